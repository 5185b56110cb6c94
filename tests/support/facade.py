"""Calling the facade without an SDK, and taking its webhooks."""

import orjson
from aiohttp import web
from httpx_sse import aconnect_sse

from tests.support.endpoint import Endpoint
from tests.support.relay import MODEL
from tests.support.waiting import eventually

ROOT = "/replicate/v1"
VERSION = "5c7d" * 16
ENDS = ("succeeded", "failed", "canceled")


async def predict(http, script=None, *, model=MODEL, headers=None, input=None, **fields):
    body = {"input": {"sim": script or {}, **(input or {})}, **fields}
    answer = await http.post(f"{ROOT}/models/{model}/predictions", json=body, headers=headers)
    assert answer.status_code == 201, answer.text
    return answer.json()


async def when(http, prediction, condition=lambda now: now["status"] in ENDS):
    async def satisfying():
        now = (await http.get(prediction["urls"]["get"])).json()
        return condition(now) and now

    return await eventually(satisfying)


async def provider_id(relay, prediction):
    async def bound():
        return (await relay.client.get(prediction["id"])).provider_job_id

    return await eventually(bound)


async def read_events(http, url, into, headers=None):
    async with aconnect_sse(http, "GET", url, headers=headers or {}) as source:
        async for event in source.aiter_sse():
            if event.data:  # This reader makes an event of a comment.
                into.append(event)


class Inbox(Endpoint):
    def __init__(self):
        self.status, self.queries = 200, []

        async def take(request):
            self.queries.append(request.rel_url.raw_query_string)
            return web.Response(status=self.status)

        super().__init__(take)

    def bodies(self, path):
        return [orjson.loads(body) for to, _, body in self.requests if to == path]
