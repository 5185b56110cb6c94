"""The standard job as an async DBOS workflow, started directly, since a queue would add its polling."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import orjson
from dbos import DBOS, SetWorkflowID
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from bench.peers import steps
from bench.peers.settings import SETTINGS, calm_the_collector
from bench.peers.signatures import is_signed

DBOS(
    config={
        "name": "standard-job",
        "system_database_url": SETTINGS["database_url"],
        "executor_id": str(os.getpid()),
        "enable_otlp": False,
        "log_level": "WARNING",
    }
)
create = DBOS.step()(steps.create)
copy_and_announce = DBOS.step()(steps.copy_and_announce)


@DBOS.workflow()
async def job(key: str, request: dict[str, Any]) -> None:
    provider_job_id = await create(key, request)
    file_url = await DBOS.recv_async(timeout_seconds=3600)
    await copy_and_announce(key, provider_job_id, file_url)


async def submit(request: Request) -> Response:
    key, body = request.path_params["key"], orjson.loads(await request.body())
    with SetWorkflowID(key):
        await DBOS.start_workflow_async(job, key, body)
    return Response(status_code=201)


async def webhook(request: Request) -> Response:
    body = await request.body()
    if not is_signed(request.headers, body):
        return Response(status_code=401)
    prediction = orjson.loads(body)
    if prediction["status"] in steps.ENDS:  # Progress is dropped, where jobrelay records it.
        await DBOS.send_async(request.path_params["key"], prediction["output"][0])
    return Response()


@asynccontextmanager
async def lifespan(_: Starlette) -> AsyncIterator[None]:
    DBOS.launch()
    calm_the_collector()
    yield


routes = [Route("/jobs/{key}", submit, methods=["POST"]), Route("/webhooks/{key}", webhook, methods=["POST"])]
app = Starlette(routes=routes, lifespan=lifespan)
