"""The route that makes tokens for browsers."""

from fastapi import APIRouter, Request, Response

from jobrelay.api.http import answer, body_of, caller_of
from jobrelay.api.openapi import route_docs
from jobrelay.schemas.requests import TokenRequest
from jobrelay.schemas.views import Token

router = APIRouter(prefix="/v1", tags=["tokens"])


@router.post("/tokens", **route_docs(Token, body=TokenRequest))
async def create_token(request: Request) -> Response:
    """A short-lived stand-in for the key, which reads some jobs or makes one upload, and can do nothing else.

    Its list of jobs takes only the filters `state`, `group`, `action`, `since` and `until`, and its own `user`.
    """
    services, caller = await caller_of(request)
    return answer(await services.tokens.create(caller, await body_of(request, TokenRequest)))
