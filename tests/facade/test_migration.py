"""docs/migrate-from-replicate.md, step by step, while an application of the official SDK keeps making predictions."""

import asyncio
import itertools
import re
import shlex
import ssl
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import orjson
import replicate
from replicate.webhook import InvalidSignatureError, WebhookSigningSecret

from jobrelay.sim.fal import FalSim
from tests.support.certificates import Authority
from tests.support.facade import ENDS, Inbox
from tests.support.tls_proxy import TlsProxy
from tests.support.waiting import eventually

GUIDE = (Path(__file__).parents[2] / "docs/migrate-from-replicate.md").read_text()
MODEL = "black-forest-labs/flux-schnell"
USERS = 6


def settings_by_step():
    """Accounts add up, and a route's block replaces the one before it."""
    accounts, steps = "", {}
    for title, text in re.findall(r"^## \d\. (.+?)\n(.*?)(?=^## |\Z)", GUIDE, re.MULTILINE | re.DOTALL):
        blocks = re.findall(r"```toml\n(.*?)```", text, re.DOTALL)
        accounts += "".join(block for block in blocks if block.startswith("[providers."))
        steps[title] = accounts + "".join(block for block in blocks if not block.startswith("[providers."))
    return steps


class Application:
    """It never retries, so any request that a restart refuses or drops fails the test."""

    def __init__(self, authority):
        self._trust = ssl.create_default_context(cafile=authority.file)
        self._numbers = itertools.count()
        self.step = None  # None during a change, when either side of it may serve.
        self.ids, self.ended, self.steps = {}, {}, defaultdict(list)

    def point_at(self, base_url, key, webhook):
        # The door balances connections, where a real one balances requests: so each request has its own.
        transport = httpx.AsyncHTTPTransport(verify=self._trust, limits=httpx.Limits(max_keepalive_connections=0))
        self.client, self._webhook = replicate.Client(key, base_url=base_url, transport=transport), webhook

    async def create(self, script):
        prompt, step = f"picture {next(self._numbers)}", self.step
        job_input = {"prompt": prompt, "num_outputs": 1, "sim": {"file_bytes": 1000, **script}}
        created = await self.client.predictions.async_create(model=MODEL, input=job_input, webhook=self._webhook)
        self.ids[prompt] = created.id
        if step == self.step:
            self.steps[step].append(prompt)
        return prompt

    async def wait(self, prompt):
        while (now := await self.client.predictions.async_get(self.ids[prompt])).status not in ENDS:
            await asyncio.sleep(0.15)
        self.ended[prompt] = now

    async def use(self, stop):
        while not stop.is_set():
            await self.wait(await self.create({}))


class Walk:
    def __init__(self, relay, doors, app, users, sims):
        self.relay, self.doors, self.app, self.users, self.sims = relay, doors, app, users, sims

    async def until(self, condition):
        await eventually(lambda: condition() or any(user.done() for user in self.users), 90)
        for user in filter(asyncio.Task.done, self.users):
            user.result()

    def paid_for(self, prompt):
        return [
            (name, job) for name, sim in self.sims.items() for job in sim.jobs.values() if job.input["prompt"] == prompt
        ]

    async def restart_with(self, text):
        relay, (inner, outer) = self.relay, self.doors
        old, old_port = relay.nodes[-1], outer.target_port
        relay.use_file(text)
        inner.target_port = outer.target_port = urlsplit((await relay.start()).url).port
        await self.until(lambda: not outer.open_connections[old_port])
        await old.stop()

    async def take(self, title, text, jobs=12, then=lambda: None):
        """One prediction is open at its provider all through the change."""
        app = self.app
        app.step = None
        held = await app.create({"hold": True})
        await self.until(lambda: self.paid_for(held))
        await self.restart_with(text)
        then()
        app.step = title
        await app.client.predictions.async_get(app.ids[held])
        waiting = asyncio.create_task(app.wait(held))
        while not waiting.done():  # It and its shadow reach their providers in either order.
            await asyncio.gather(*(sim.finish() for sim in self.sims.values()))
            await asyncio.wait([waiting], timeout=0.5)
        await waiting
        await self.until(lambda: sum(prompt in app.ended for prompt in app.steps[title]) >= jobs)


def signed_by(secrets, headers, body):
    for name, secret in secrets.items():
        with suppress(InvalidSignatureError):
            replicate.webhooks.validate(
                headers=dict(headers), body=body.decode(), secret=WebhookSigningSecret(key=secret)
            )
            return name
    return None


async def test_the_guide_loses_and_doubles_no_job_from_replicate_to_fal_and_back(idle_relay, tmp_path):
    relay, steps, authority = idle_relay, settings_by_step(), Authority(tmp_path / "tls")
    assert list(steps) == ["Adopt", "Switch the URL", "Shadow", "Canary", "Cut over", "Roll back"]
    sims = {"replicate": relay.sim, "fal": await relay.add_account("fal", FalSim())}
    app, stop = Application(authority), asyncio.Event()
    async with TlsProxy(relay.port) as inner, TlsProxy(relay.port, authority) as outer, Inbox() as handler:
        # Variables give this machine's addresses and keys. All else is the guide's.
        relay.url, handler_url = inner.url, f"{handler.url}/hooks"
        relay.configure({"public_url": inner.url, "server.url": outer.url, "callbacks.private_hosts": "127.0.0.1"})
        relay.configure({"providers.replicate.forward_url": handler_url, "timing.poll_first_with_webhooks_seconds": 2})
        relay.use_file(steps["Adopt"])
        assert "forward_url" in steps["Adopt"] and relay.settings.providers["replicate"].forward_url == handler_url
        await relay.start()
        key = await relay.new_key("default")

        app.point_at(relay.sim.url, relay.sim.api_key, f"{inner.url}/webhooks/replicate")
        app.step = "Adopt"
        users = [asyncio.create_task(app.use(stop)) for _ in range(USERS)]
        walk = Walk(relay, (inner, outer), app, users, sims)
        try:
            await relay.completions(12)
            await walk.take(
                "Switch the URL",
                steps["Switch the URL"],
                then=lambda: app.point_at(f"{outer.url}/replicate", key, handler_url),
            )
            await walk.take("Shadow", steps["Shadow"], jobs=30)
            # Times on a busy test machine say nothing of the providers.
            command = shlex.split(re.search(r"^jobrelay (compare .*)", GUIDE, re.MULTILINE)[1])
            compared = await relay.command(*command, "--json", "--jobs-min", 3, "--latency-ratio-max", 1000)
            assert orjson.loads(compared.stdout)["shadows"][0]["states_agree"] == 1
            await walk.take("Canary", steps["Canary"])
            await walk.until(lambda: len({at for it in app.steps["Canary"] for at, _ in walk.paid_for(it)}) == 2)
            await walk.take("Cut over", steps["Cut over"])
            await walk.take("Roll back", steps["Roll back"])
            stop.set()
            await asyncio.gather(*users)
        finally:
            for user in users:
                user.cancel()

        async def is_at_rest():
            return not await relay.sql("SELECT FROM tasks WHERE kind <> 'sweep' UNION ALL SELECT FROM outbox")

        await relay.completions(len(app.ids))
        await eventually(is_at_rest)
        secrets = {"replicate": relay.sim.webhook_secret}
        secrets["ours"] = (await app.client.webhooks.default.async_secret()).key
        shadows = await relay.sql("SELECT provider, provider_job_id FROM jobs WHERE shadow_of IS NOT NULL")
        oldest_link = app.ended[app.steps["Switch the URL"][0]].output[0]
        assert len((await relay.http_with().get(oldest_link)).content) == 1000

    # Each prediction was paid for once, beside its shadow, and each of those bills was announced once.
    assert sum(len(sim.bills) for sim in sims.values()) == len(app.ids) + len(shadows)
    paid = {it: [(at, job.id) for at, job in walk.paid_for(it) if (at, job.id) not in shadows] for it in app.ids}
    assert {len(bills) for bills in paid.values()} == {1} and {at for at, _ in shadows} == {"fal"}
    completions = [event["data"] for event in await relay.events()]
    announced = Counter((job["provider"], job["provider_job_id"]) for job in completions)
    assert announced == Counter(bills[0] for bills in paid.values())
    assert {job["state"] for job in completions} == {"completed"}
    assert {title: {paid[prompt][0][0] for prompt in app.steps[title]} for title in steps} == {
        **{title: {"replicate"} for title in steps},
        "Canary": {"replicate", "fal"},
        "Cut over": {"fal"},
    }

    # The application saw each end in one shape, by polling and by a webhook that it could verify.
    assert {prompt: (it.id, it.status, len(it.output), type(it.output[0])) for prompt, it in app.ended.items()} == {
        prompt: (known_as, "succeeded", 1, str) for prompt, known_as in app.ids.items()
    }
    assert {told["id"] for told in handler.bodies("/hooks") if told["status"] == "succeeded"} == set(app.ids.values())
    assert {signed_by(secrets, headers, body) for _, headers, body in handler.requests} == set(secrets)
