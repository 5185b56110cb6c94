"""Whatever the API accepts, `decide` can take to an end, and every event on the way can be published."""

import json
from datetime import timedelta
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from jobrelay.adapters.registry import open_adapters
from jobrelay.ledger.creation import Created
from jobrelay.lifecycle import facts
from jobrelay.lifecycle.decide import begin, decide
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.events import Completion, Transition, completion_event, transition_event
from jobrelay.schemas.observation import Observation
from jobrelay.schemas.records import Copied, JobRecord, WebhookFilter
from jobrelay.schemas.requests import YEAR_SECONDS, JobRequest
from jobrelay.service.submission import Submission
from jobrelay.workers.notifier import check_callback_url
from tests.support.values import JSON_VALUES, settings_with

SETTINGS = settings_with(callbacks={"private_hosts": ["localhost", "my_app", "127.0.0.1"]})
ADAPTER = open_adapters(SETTINGS)["replicate"]

VALID_URLS = [
    "https://app.example/hook",
    "https://APP.Example.:8443/a[0]/{b}?c=[d]#e",
    "https://xn--bcher-kva.example",
    "https://1st.a-b_c.example?x=a@b",
    "https://192.0.0.9/",
    "https://[2a00::1]:443/",
    "http://my_app:8000/hook",
    "http://127.0.0.1:1/",
]
INVALID_HOSTS = [
    *(
        "app.[env].localhost",
        "[env]",
        "app.example]",
        "[::1",
        "[v1.a]",
        "[192.0.0.9]",
        "[2a00::1]x",
        "[2a00::1%25a]",
    ),
    *("{env}.example", "${HOST}", "<host>", "*.example", "a%2eb.example", "a\\b.example", "a,b.example", "a|b", "a'b"),
    *("", ".", "a..example", ".example", "-a.example", "a-.example", f"{'a' * 64}.example", "a." * 130 + "example"),
    *("256.1.1.1", "1.2.3", "2130706433", "0x7f.1", "0x7f000001", "127.0.0.1.", "xn--.example", "xn--a.example"),
    *("a.example:0", "a.example:65536", "a.example:-1", "a.example:+1", "a.example:8_0", "a.example:port", "a:1:2"),
]


@pytest.mark.parametrize("url", VALID_URLS)
def test_a_valid_callback_url_is_taken(url):
    assert check_callback_url(url, SETTINGS.callbacks) is None


@pytest.mark.parametrize("host", INVALID_HOSTS, ids=lambda host: host[:20])
def test_a_callback_url_needs_a_valid_host_and_port(host):
    with pytest.raises(Refusal, match="not a valid URL"):
        check_callback_url(f"https://{host}/hook", SETTINGS.callbacks)


def joined(*pieces):
    return st.lists(st.sampled_from(pieces), max_size=3).map("".join)


PIECES = ["a", "b.", "[env].", "[", "]", "@", ":", "%", "%41", "\\", "xn--", "_", "-", "1", "{x}", "#", "?", "/"]
URLS = st.sampled_from(VALID_URLS) | st.builds(
    "https://{}{}{}/{}".format,
    joined(*PIECES),
    st.sampled_from(["app.example", "localhost", "[2a00::1]"]),
    st.sampled_from(["", "", ":", ":8443", ".", "]"]),
    joined(*PIECES),
)
TEXT = st.text(min_size=1, max_size=9) | st.sampled_from(["{0}", "%s", "a:b%", "\u2028", "\uffff", "😀" * 255, " "])
OBJECTS = st.dictionaries(TEXT | st.just("\x00"), JSON_VALUES | st.just("RAW"), max_size=3)
RAW = st.sampled_from(["1e999", "-0", "9" * 4000, "[" * 120 + "]" * 120, '"\\u0000"'])
REQUESTS = st.fixed_dictionaries(
    {"provider": st.just("replicate"), "model": st.just("a/b"), "input": OBJECTS, "callback_url": st.none() | URLS},
    optional={
        "metadata": OBJECTS,
        "deadline_seconds": st.floats(0, YEAR_SECONDS),
        "source": st.fixed_dictionaries({"id": TEXT, "version": st.integers(0, 2**63)}),
        "action": TEXT,
    },
)
WEBHOOKS = st.sampled_from([None, WebhookFilter(()), WebhookFilter(("start", "output", "logs", "completed"))])
ENDINGS = ["completed", "failed", "refused", "canceled", "deadline", "erased"]


async def accepted(body, webhook):
    """The job that the API's own checks let through to the ledger."""
    recorded = []

    async def create(job):
        recorded.append(job)
        return Created(JobRecord(job.row), is_new=True)

    async def no_rows(*_, **__):
        raise Refusal(400, "invalid_request", "A refused request has no earlier job here.")

    ledger = SimpleNamespace(settings=SETTINGS, create=create, database=SimpleNamespace(rows=no_rows))
    providers = SimpleNamespace(account=lambda *_: SimpleNamespace(adapter=ADAPTER))
    request = msgspec.json.decode(body, type=JobRequest)
    await Submission(ledger, providers).create(SimpleNamespace(tenant="default"), request, "key", webhook=webhook)
    return recorded[0]


def answer(job, task, ending):
    ids, attempt = (job.row.job_id, task.lease_id), job.row.attempt
    # A create that is under way holds the lease of the lookup that would follow a crash.
    if task.kind == "lookup" and ending == "refused":
        return facts.CreateRefused(*ids, "422")
    return {
        "lookup": lambda: facts.CreateAccepted(*ids, attempt, Observation("p1", "processing", "running")),
        "poll": lambda: facts.Polled(*ids, Observation("p1", "processing", "running")),
        "cancel": lambda: facts.CancelAnswered(*ids, attempt, Observation("p1", "canceled", "canceled")),
        "copy": lambda: facts.FilesCopied(*ids, Copied(output='"text"')),
        "progress": lambda: facts.ProgressSent(*ids, job.row.webhook.start_is_due),
        "notify": lambda: facts.CallbackAnswered(*ids, "200", delivered=True),
        "sweep": lambda: facts.Swept(*ids),
    }[task.kind]()


def what_ends(job_id, ending):
    return {
        "completed": facts.Observed(job_id, Observation("p1", "succeeded", "completed", output='"text"'), "poll"),
        "failed": facts.Observed(job_id, Observation("p1", "failed", "failed", error="no"), "poll"),
        "canceled": facts.CancelRequested(job_id),
        "erased": facts.Erased(job_id, "api"),
    }.get(ending)


def published(changes, job_input):
    """Checks the events, and the row as the ledger would write it."""
    job = changes.job
    assert "\x00" not in "".join(it for it in msgspec.structs.astuple(job.row) if isinstance(it, str))
    assert "\x00" not in "".join(entry.detail for entry in changes.timeline)
    for entry in changes.timeline:
        if entry.state:
            event = transition_event(job, entry, job_input)
            assert msgspec.json.decode(event.value, type=Transition).state == entry.state
    if job.row.finished_at:
        event = completion_event(job, "https://jobs.test")
        assert json.loads(event.value)["data"]["state"] == job.row.state
        assert msgspec.json.decode(event.value, type=Completion).subject == job.row.job_id
    return job


@settings(max_examples=300)
@given(REQUESTS, RAW, WEBHOOKS)
async def test_whatever_is_accepted_can_be_taken_to_each_end(request_fields, raw, webhook):
    try:
        body = json.dumps(request_fields).replace('"RAW"', raw)
        new = await accepted(body, webhook if request_fields["callback_url"] else None)
    except (Refusal, msgspec.ValidationError):
        reject()
    for ending in ENDINGS:
        job, now = published(begin(new.row, ADAPTER.policy), new.input), new.row.created_at
        job_id, fact = job.row.job_id, None
        for step in range(40):
            if step == 2 and (fact := what_ends(job_id, ending)):
                pass
            elif task := next((task for task in job.tasks if task.lease_id), None):
                fact = answer(job, task, ending)
            elif job.tasks:
                task = min(job.tasks, key=lambda task: task.due_at)
                late = timedelta(seconds=YEAR_SECONDS if ending == "deadline" and step > 1 else 0)
                now, fact = max(now, task.due_at) + late, facts.Claimed(job_id, task.kind, f"lease{step}")
            else:
                break
            job = published(decide(job, fact, now, ADAPTER.policy), new.input)
        assert job.row.finished_at and not job.tasks, ending
