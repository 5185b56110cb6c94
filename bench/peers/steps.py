"""The standard job's two durable steps, shared by the workflow engines.

They do less than jobrelay does: no poller, no guards, and a completion sent without a transaction.
"""

import hashlib
import os
from functools import cache
from typing import Any
from urllib.parse import unquote, urlsplit

import aiohttp
import orjson
from minio import Minio
from yarl import URL

from bench.peers.producer import AckedProducer
from bench.peers.settings import SETTINGS

ENDS = ("succeeded", "failed", "canceled")
_STORE = urlsplit(SETTINGS["storage"]["url"])
_HEADERS = {"Authorization": f"Bearer {SETTINGS['provider_key']}", "Content-Type": "application/json"}


async def create(key: str, request: dict[str, Any]) -> str:
    body = orjson.dumps({"input": request["input"], "webhook": SETTINGS["webhook_url"].format(key=key)})
    url = f"{SETTINGS['provider_url']}/models/{request['model']}/predictions"
    async with _http().post(url, data=body, headers=_HEADERS) as reply:
        return orjson.loads(await reply.read())["id"]


async def copy_and_announce(key: str, provider_job_id: str, file_url: str) -> None:
    async with _http().get(file_url) as reply:
        content = await reply.read()
    asset = {"key": f"assets/{key}.png", "size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    if _STORE.scheme == "s3":
        # Cheaper than the SDK's own put, which blocks a thread and hashes the bytes again.
        url = URL(_s3().presigned_put_object(_STORE.netloc, asset["key"]), encoded=True)
        async with _http().put(url, data=content) as reply:
            await reply.read()
    else:
        _write(f"{_root()}/{asset['key']}", content)
    job = {"request_key": key, "state": "completed", "provider_job_id": provider_job_id, "output_assets": [asset]}
    await _producer().send(key, orjson.dumps({"data": job}))


def _write(path: str, content: bytes) -> None:
    """On the loop: in memory that takes less than a hop to a thread."""
    with open(f"{path}.part", "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    os.rename(f"{path}.part", path)


@cache
def _root() -> str:
    os.makedirs(f"{unquote(_STORE.path)}/assets", exist_ok=True)
    return unquote(_STORE.path)


@cache
def _http() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(raise_for_status=True, cookie_jar=aiohttp.DummyCookieJar())


@cache
def _producer() -> AckedProducer:
    return AckedProducer(linger_ms=0.5)


@cache
def _s3() -> Minio:
    store = SETTINGS["storage"]
    keys = {name: store[name] for name in ("access_key", "secret_key", "region")}
    return Minio(urlsplit(store["endpoint"]).netloc, secure=False, **keys)
