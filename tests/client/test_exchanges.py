"""What the clients send, and how they go on after a break. A script stands in for the server."""

import inspect
import io
import os
import pickle
from functools import partial
from unittest.mock import create_autospec

import httpx
import msgspec
import pytest

from jobrelay.client import ApiError, AsyncClient, Client, JobrelayError, LiveEvent, Unreachable, WaitTimeout, verbs
from jobrelay.client.fake import FakeRelay

JOB = FakeRelay().client().run("replicate", "acme/painter", {}, key="a")
ASSET = JOB.output_assets[0]


def answer(view):
    return httpx.Response(200, content=msgspec.json.encode(view))


class Broken(httpx.SyncByteStream, httpx.AsyncByteStream):
    def __init__(self, start):
        self._start = start

    def __iter__(self):
        yield self._start
        raise httpx.ReadError("The connection was reset.")

    async def __aiter__(self):
        for chunk in self:
            yield chunk


def frames(*events):
    return b"".join(b"id: %b\nevent: %b\ndata: %b\n\n" % (id, kind, msgspec.json.encode(it)) for id, kind, it in events)


def stream(**body):
    return httpx.Response(200, headers={"content-type": "text/event-stream"}, **body)


@pytest.fixture
def scripted(either):
    """A client that gets these answers in turn, and the list of its requests."""

    def make(*answers, retry_seconds=60):
        requests, left = [], iter(answers)

        def respond(request):
            requests.append(request)
            if isinstance(response := next(left), Exception):
                raise response
            return response

        options = {"transport": httpx.MockTransport(respond), "retry_seconds": retry_seconds}
        return either(
            *(partial(it, "http://relay.test", "jr_key", **options) for it in (Client, AsyncClient))
        ), requests

    return make


def test_both_clients_have_the_same_methods_and_mocks_see_their_parameters():
    def methods(kind):
        public = {name: it for name, it in vars(kind).items() if not name.startswith("_")}
        return {name: list(inspect.signature(it).parameters.values()) for name, it in public.items()}

    assert methods(Client) == methods(AsyncClient)
    assert inspect.iscoroutinefunction(AsyncClient.run) and Client.run.__doc__ == verbs.run.__doc__
    mock = create_autospec(Client, instance=True)
    mock.wait("job_1", timeout=5)
    with pytest.raises(TypeError):
        mock.wait()


def test_a_quick_run_is_one_request_and_is_retried_under_its_key(scripted):
    client, requests = scripted(httpx.ReadError("lost"), answer(JOB))
    assert client.run("replicate", "acme/painter", {}, key="a") == JOB
    assert [(it.method, it.headers["idempotency-key"], it.headers["prefer"]) for it in requests] == [
        ("POST", "a", "wait=25")
    ] * 2


def pipe_of(content):
    reading, writing = os.pipe()
    os.write(writing, content)
    os.close(writing)
    return open(reading, "rb")


def past_its_header(content):
    file = io.BytesIO(b"header" + content)
    file.read(len(b"header"))
    return file


@pytest.mark.parametrize("source", [pipe_of, past_its_header, memoryview])
def test_a_retried_upload_sends_the_same_bytes_under_one_key(scripted, source):
    client, requests = scripted(httpx.Response(503), answer(ASSET))
    with source(b"photo") as file:
        assert client.upload(file, user="ann") == ASSET
    assert [(it.content, it.headers["content-length"], it.url.query) for it in requests] == [
        (b"photo", "5", b"user=ann")
    ] * 2
    assert len({it.headers["idempotency-key"] for it in requests}) == 1


class AsyncFile:
    async def read(self, size):
        return b""


@pytest.mark.parametrize("source", [io.StringIO("text"), AsyncFile(), None, 3, [b"photo"]])
def test_what_is_no_binary_file_is_refused_before_any_request(scripted, source):
    client, requests = scripted()
    with pytest.raises(TypeError, match="opened in binary mode"):
        client.upload(source)
    assert requests == []


def test_a_live_stream_resumes_after_each_kind_of_break_and_repeats_nothing(scripted):
    first = frames((b"3", b"output", "Hi\n"), (b"3", b"logs", "one, two"), (b"3", b"progress", 0.5))
    second = frames((b"3", b"logs", "one"), (b"3", b"logs", ", two, three"), (b"3", b"progress", 0.5))
    last = frames((b"3", b"logs", "rolled over"), (b"5", b"output", "\u2028!"), (b"5", b"novelty", 1))
    client, requests = scripted(
        stream(stream=Broken(first + b': waiting\n\nid: 9\nevent: output\ndata: "cut')),
        httpx.ConnectError("refused"),
        stream(content=second),
        stream(content=last + frames((b"end", b"end", JOB))),
    )
    assert list(client.live(JOB.job_id)) == [
        LiveEvent("output", "Hi\n"),
        LiveEvent("logs", "one, two"),
        LiveEvent("progress", progress=0.5),
        LiveEvent("logs", ", three"),
        LiveEvent("logs", "rolled over"),
        LiveEvent("output", "\u2028!"),
        LiveEvent("end", job=JOB),
    ]
    assert [it.headers["last-event-id"] for it in requests] == ["0", "3", "3", "3"]


def test_a_live_stream_gives_up_on_a_lost_server_or_another_site(scripted):
    client, _ = scripted(stream(content=b""), httpx.ConnectError("refused"), retry_seconds=0)
    with pytest.raises(Unreachable):
        list(client.live(JOB.job_id))
    client, _ = scripted(httpx.Response(200, html="<p>Log in</p>"))
    with pytest.raises(JobrelayError, match="is not jobrelay's"):
        list(client.live(JOB.job_id))


def test_a_batch_is_split_by_count_and_size_and_checked_whole_first(scripted):
    def jobs(count, prompt=""):
        return [{"route": "r", "input": {"prompt": prompt}, "key": str(number)} for number in range(count)]

    sizes = [1000, 1, 2, 1]
    client, requests = scripted(*(answer({"items": [{"status": 201, "job": JOB}] * size}) for size in sizes))
    with pytest.raises(ApiError, match=r"jobs\[1001\].*`usr`"):
        client.submit_batch([*jobs(1001), {"route": "r", "input": {}, "usr": "ann"}])
    assert (client.submit_batch([]), requests) == ([], [])
    assert (
        len(client.submit_batch(jobs(1001)) + client.submit_batch(jobs(3, "x" * (verbs.BATCH_BYTES_MAX // 3)))) == 1004
    )
    assert [len(msgspec.json.decode(it.content)["jobs"]) for it in requests] == sizes


def test_an_erasure_goes_on_until_nothing_is_left(scripted):
    receipt = {"jobs_erased": 2, "files_erased": 3, "kafka_copies_expire_at": JOB.created_at}
    client, _ = scripted(*(answer(receipt | {"has_more": more}) for more in (True, True, False)))
    total = client.erase_user("ann")
    assert (total.jobs_erased, total.files_erased, total.has_more) == (6, 9, False)


@pytest.mark.parametrize("error", [ApiError(402, "budget_exceeded", "Too dear.", {"scope": "user"}), WaitTimeout(JOB)])
def test_an_error_can_leave_a_worker_process(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), vars(copy)) == (str(error), vars(error))
