"""The official SDKs, given only a base URL and a key, and a certificate authority by their runtime's own variable."""

import asyncio
import hashlib
import io
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import orjson
import pytest
import replicate
from replicate.exceptions import ModelError, ReplicateError
from replicate.webhook import InvalidSignatureError

from jobrelay.schemas.errors import Unavailable
from jobrelay.service.submission import Submission
from jobrelay.sim.fal import FalSim
from tests.support.certificates import Authority
from tests.support.environments import environment
from tests.support.facade import ROOT, VERSION, Inbox
from tests.support.javascript import node_environment
from tests.support.tls_proxy import TlsProxy

TOKENS = ["Two", " lines,\n", "\n", " é", " and", " and", ""]
UPLOAD = "The bytes of an input file."
VERSIONS = {"on-replicate": "a" * 64, "on-fal": "b" * 64}
ON_FAL = 'provider = "fal", model = "fal-ai/flux/dev"'
ROUTES = f"""
[routes]
"on-replicate/painter".targets = [{{ provider = "replicate", model = "acme/painter" }}]
"on-replicate/painter:{VERSIONS["on-replicate"]}".targets = [{{ provider = "replicate", model = "{VERSION}" }}]
"on-replicate/writer".targets = [{{ provider = "replicate", model = "acme/writer" }}]
"on-fal/painter".targets = [{{ {ON_FAL}, output = "$.images[*].url" }}]
"on-fal/painter:{VERSIONS["on-fal"]}".targets = [{{ {ON_FAL}, output = "$.images[*].url" }}]
"on-fal/writer".targets = [{{ {ON_FAL}, output = "$.output" }}]
"""


def until(condition):
    give_up_at = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < give_up_at
        time.sleep(0.1)
    return value


class PythonApplication:
    """The same flows as `application.cjs`."""

    FLOWS = ("run", "versioned", "failure", "wait", "cancel", "stream", "file", "webhook")

    def __init__(self, url, key, owner, inbox):
        self.client = replicate.Client(key, base_url=f"{url}/replicate")
        self.owner, self.painter, self.inbox = owner, f"{owner}/painter", inbox

    def seen(self):
        with ThreadPoolExecutor(len(self.FLOWS)) as threads:
            seen = dict(zip(self.FLOWS, threads.map(lambda flow: getattr(self, flow)(), self.FLOWS), strict=True))
        pages = replicate.paginate(self.client.predictions.list)
        return seen | {"list": sorted(prediction.status for page in pages for prediction in page)}

    def run(self):
        files = self.client.run(self.painter, {"prompt": f"{self.owner} py run", "sim": {"files": 2}})
        return [hashlib.sha256(file.read()).hexdigest() for file in files]

    def versioned(self):
        job_input = {"prompt": f"{self.owner} py versioned", "sim": {"run_seconds": 1.5}}
        files = self.client.run(f"{self.painter}:{VERSIONS[self.owner]}", job_input, wait=False)
        return [hashlib.sha256(file.read()).hexdigest() for file in files]

    def failure(self):
        with pytest.raises(ModelError) as failure:
            self.client.run(self.painter, {"sim": {"status": "failed"}})
        return str(failure.value)

    def wait(self):
        prediction = self.client.predictions.create(model=self.painter, input={})
        first = prediction.status
        prediction.wait()
        return [first, prediction.status]

    def cancel(self):
        prediction = self.client.predictions.create(model=self.painter, input={"sim": {"hold": True}})
        until(lambda: self.client.predictions.get(prediction.id).logs)
        prediction.cancel()
        prediction.wait()
        return prediction.status

    def stream(self):
        events = list(self.client.stream(f"{self.owner}/writer", input={"sim": {"tokens": TOKENS, "run_seconds": 1}}))
        return ["".join(map(str, events)), events[-1].event.value]

    def file(self):
        self.client.run(self.painter, {"prompt": f"{self.owner} py file", "image": io.BytesIO(UPLOAD.encode())})
        return [file.size for file in self.client.files.list()]

    def webhook(self):
        path = f"/{self.owner}"
        prediction = self.client.predictions.create(model=self.painter, input={}, webhook=self.inbox.url + path)
        _, headers, body = until(lambda: next((it for it in self.inbox.requests if it[0] == path), None))

        def is_valid(text):
            try:
                secret = self.client.webhooks.default.secret()
                replicate.webhooks.validate(headers=dict(headers), body=text, secret=secret, tolerance=300)
            except InvalidSignatureError:
                return False
            return True

        told = orjson.loads(body)
        return [told["id"] == prediction.id, told["status"], is_valid(body.decode()), is_valid(f"{body.decode()} ")]


def javascript_sees(variables, url, key, owner):
    given = {"auth": key, "baseUrl": url + ROOT, "owner": owner, "version": VERSIONS[owner]}
    script = Path(__file__).with_name("application.cjs")
    command = ["node", script, orjson.dumps(given | {"tokens": TOKENS, "upload": UPLOAD})]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return orjson.loads(done.stdout)


def the_rest_of_the_python_sdk(base_url, key, sim):
    """Names that are no route's, and so go to the Replicate account."""
    client = replicate.Client(key, base_url=base_url)
    assert client.accounts.current().username == "default"
    assert client.models.get("acme/painter").description == "A simulated model"
    assert client.models.get("on-fal/painter").name == "painter"
    with pytest.raises(ReplicateError, match="acme/missing") as missing:
        client.models.get("acme/missing")
    assert missing.value.status == 404

    deployed = client.deployments.get("acme/fleet").predictions.create({}, wait=True)
    deployed.wait()
    training = client.trainings.create(f"acme/base:{VERSION}", input={"steps": 1}, destination="acme/tuned")
    assert (deployed.status, training.destination, training.version) == ("succeeded", "acme/tuned", VERSION)
    trained = until(lambda: client.trainings.get(training.id).output)
    assert trained["version"].startswith("acme/tuned:") and "/v1/links/" in trained["weights"]
    assert client.trainings.cancel(training.id).status == "succeeded"
    assert [[it.id for it in kind.list()] for kind in (client.trainings, client.predictions)] == [
        [training.id],
        [deployed.id],
    ]

    # The version's schema says that it yields tokens, so `run` polls for them one by one.
    sim.faults.iterator_versions = True
    script = {"tokens": TOKENS, "run_seconds": 2}
    pieces = client.run(f"acme/writer:{'c' * 64}", {"sim": script}, wait=False)
    assert not isinstance(pieces, list) and list(pieces) == TOKENS

    file = client.files.create(io.BytesIO(b"words"), filename="näme.txt", metadata={"for": "a test"})
    assert (file.name, file.metadata, file.content_type) == ("näme.txt", {"for": "a test"}, "text/plain")
    assert client.files.get(file.id) == file and client.files.delete(file.id) and client.files.list() == []

    def create_with_a_key():
        keyed = replicate.Client(key, base_url=base_url, headers={"Idempotency-Key": "order-583"})
        job_input = {"image": io.BytesIO(b"an image"), "mask": io.BytesIO(b"its mask")}
        return keyed.predictions.create(model="acme/painter", input=job_input)

    first, repeat = create_with_a_key(), create_with_a_key()
    assert first.id == repeat.id and {file.urls["get"] for file in client.files.list()} == set(first.input.values())


async def test_the_official_sdks_pass_every_flow_with_replicate_and_with_fal(idle_relay, tmp_path, monkeypatch):
    relay, authority = idle_relay, Authority(tmp_path / "tls")
    variables = await asyncio.to_thread(node_environment, "replicate@1.4.0")
    variables["NODE_EXTRA_CA_CERTS"] = str(authority.file)
    sims = {"on-replicate": relay.sim, "on-fal": await relay.add_account("fal", FalSim())}
    # Replicate has none of these names, so each must be found among the routes.
    relay.sim.faults.missing_models = ("on-fal/painter", "acme/missing")
    relay.use_file(ROUTES)
    async with TlsProxy(relay.port, authority) as door, Inbox() as inbox:
        relay.configure({"server.url": door.url, "callbacks.private_hosts": "127.0.0.1"})
        await relay.start()
        monkeypatch.setenv("SSL_CERT_FILE", str(authority.file))
        runs = {}
        for owner in sims:
            python = PythonApplication(door.url, await relay.new_key(f"py-{owner}"), owner, inbox)
            key = await relay.new_key(f"js-{owner}")
            runs[owner, "py"] = python.seen, ()
            runs[owner, "js"] = javascript_sees, (variables, door.url, key, owner)
        with ThreadPoolExecutor(len(runs)) as threads:
            started = [asyncio.wrap_future(threads.submit(work, *given)) for work, given in runs.values()]
            results = await asyncio.gather(*started, return_exceptions=True)

        for (owner, sdk), seen in zip(runs, results, strict=True):
            if isinstance(seen, BaseException):
                raise seen
            paid = {job.input.get("prompt"): job for job in sims[owner].jobs.values()}
            assert "The simulated model failed." in seen.pop("failure")
            assert seen == {
                "run": paid[f"{owner} {sdk} run"].file_sha256s,
                "versioned": paid[f"{owner} {sdk} versioned"].file_sha256s,
                "wait": ["starting", "succeeded"],
                "cancel": "canceled",
                "stream": ["".join(TOKENS), "done"],
                "file": [len(UPLOAD)],
                "webhook": [True, "succeeded", True, False],
                "list": ["canceled", "failed", *["succeeded"] * 6],
            }
            assert (await relay.http_with().get(paid[f"{owner} {sdk} file"].input["image"])).text == UPLOAD
        assert [len(sim.bills) for sim in sims.values()] == [16, 16]

        await asyncio.to_thread(the_rest_of_the_python_sdk, f"{door.url}/replicate", relay.api_key, relay.sim)


PRE_RELEASE = """
import json, sys, replicate
client = replicate.Replicate(bearer_token=sys.argv[1], base_url=sys.argv[2])
output = client.run("acme/painter", input={"sim": {"shape": "text"}})
try:
    client.run("acme/painter", input={"prompt": "its commit is not confirmed"})
except replicate.APIStatusError as error:
    print(json.dumps([output, error.status_code, len(list(client.predictions.list()))]))
"""


@pytest.mark.long
async def test_the_python_pre_release_does_not_resend_a_create_that_was_recorded(relay, monkeypatch):
    create = Submission.create

    async def unconfirmed(self, caller, request, *rest, **named):
        created = await create(self, caller, request, *rest, **named)
        if b"not confirmed" in bytes(request.input):
            raise Unavailable("PostgreSQL failed")
        return created

    monkeypatch.setattr(Submission, "create", unconfirmed)
    python = await asyncio.to_thread(environment, "replicate-2", "replicate==2.0.0b4") / "python"
    command = [python, "-I", "-c", PRE_RELEASE, relay.api_key, relay.url + ROOT]
    done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, timeout=120)
    assert orjson.loads(done.stdout or "null") == ["A simulated answer.", 503, 2], done.stderr
