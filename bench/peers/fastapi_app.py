"""A webhook receiver as most teams would write it: verify, publish, and answer after the broker's ack."""

import orjson
from fastapi import FastAPI, HTTPException, Request, Response

from bench.peers.producer import AckedProducer
from bench.peers.settings import calm_the_collector
from bench.peers.signatures import is_signed

app = FastAPI(openapi_url=None)
producer = AckedProducer(linger_ms=5)  # The library's default, which makes good batches under load.


@app.post("/webhooks/{provider}/{token}")
async def receive(provider: str, request: Request) -> Response:
    body = await request.body()
    if not is_signed(request.headers, body):
        raise HTTPException(401, "The signature does not match.")
    await producer.send(f"{provider}:{orjson.loads(body)['id']}", body)
    return Response(b'{"status":"accepted"}', media_type="application/json")


calm_the_collector()
