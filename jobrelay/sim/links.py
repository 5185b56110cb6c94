"""The links that a simulator gives out: to its files, and to a page that is no file."""

import hashlib
from urllib.parse import urlencode

from aiohttp import web

from jobrelay.sim.job import Job
from jobrelay.sim.refusal import Refusal

_INDEX = r"{index:\d{1,6}}"
PLAIN_ROUTE = f"/files/{{id}}/out-{_INDEX}.png"
NAMED_ROUTE = f"/files/{{id}}/{_INDEX}/{{name}}"
PRESIGNED_ROUTE = f"/provider-outputs/{{id}}/{_INDEX}"
PAGE_ROUTE = "/pages/{id}/docs"


def file_link(origin: str, job: Job, index: int, query: dict[str, object]) -> str:
    if job.script.presigned:
        path, query = f"/provider-outputs/{job.id}/{index}", _signed_query(job, index) | query
    elif index < len(job.script.names):
        # The name is not escaped, since models join it to a folder's URL as it is.
        path = f"/files/{job.id}/{index}/{job.file_name(index)}"
    else:
        path = f"/files/{job.id}/out-{index}.png"
    return f"{origin}{path}?{urlencode(query)}" if query else origin + path


def page_link(origin: str, job: Job) -> str:
    return origin + PAGE_ROUTE.format(id=job.id)


def check_presigned(request: web.Request, job: Job, index: int) -> None:
    """As an object store does, it refuses a changed query, and a key beside the signature."""
    if "Authorization" in request.headers:
        raise Refusal(400, "Only one auth mechanism is allowed.")
    if any(request.query.get(name) != value for name, value in _signed_query(job, index).items()):
        raise Refusal(403, "The signature does not match.")


def _signed_query(job: Job, index: int) -> dict[str, object]:
    return {
        "X-Amz-Algorithm": "AWS4-HMAC-SHA256",
        "X-Amz-Credential": f"simulated/{job.created_at:%Y%m%d}/auto/s3/aws4_request",
        "X-Amz-Date": f"{job.created_at:%Y%m%dT%H%M%SZ}",
        "X-Amz-Expires": "86400",
        "X-Amz-SignedHeaders": "host",
        "X-Amz-Signature": hashlib.sha256(f"{job.id}/{index}".encode()).hexdigest(),
    }
