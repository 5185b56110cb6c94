"""The API as an ASGI application. Every error is an RFC 9457 problem."""

import logging
from functools import partial
from http import HTTPStatus
from importlib.metadata import version

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from jobrelay.api import assets, groups, jobs, openapi, operations, spending, tokens, triage
from jobrelay.api.facade import catalog, creating, files, models, predictions, streams
from jobrelay.api.facade.protocol import in_replicates_terms
from jobrelay.api.facade.views import ROOT
from jobrelay.api.parameters import refuse_unknown_parameters
from jobrelay.ledger.database import BadData
from jobrelay.net import asgi
from jobrelay.schemas.errors import Refusal, Unavailable
from jobrelay.service.services import Services

log = logging.getLogger(__name__)


def routed_app() -> FastAPI:
    """The routes and their document, which need no running service."""
    app = FastAPI(
        title="jobrelay",
        summary="Pay for a job once, keep its files, and announce its end once.",
        version=version("jobrelay"),
        docs_url=None,  # FastAPI's pages load scripts from a CDN.
        redoc_url=None,
        redirect_slashes=False,
        dependencies=[Depends(refuse_unknown_parameters)],
        # FastAPI's own telemetry would hold paths, and so the tokens of links.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        generate_unique_id_function=lambda route: route.name,
    )
    app.openapi = partial(openapi.document, app)  # type: ignore[method-assign]
    for routes in (
        jobs,
        groups,
        spending,
        assets,
        tokens,
        operations,
        triage,
        creating,
        predictions,
        streams,
        files,
        catalog,
        models,
    ):
        app.include_router(routes.router)
    for kind in (Refusal, Unavailable, BadData, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _as_problem)
    return app


def create_app(services: Services) -> ASGIApp:
    app = routed_app()
    app.state.services = services

    async def with_shortcut(scope: Scope, receive: Receive, send: Send) -> None:
        """Send a create straight to its handler, because FastAPI's routing costs more than the handler does."""
        if scope["path"] != "/v1/jobs" or scope["method"] != "POST" or scope["query_string"]:
            return await app(scope, receive, send)
        scope["app"] = app
        request = Request(scope, receive)
        try:
            response = await jobs.create_job(request)
        except Exception as error:
            response = await _as_problem(request, error)
            if response.status_code == 500:
                log.exception("A create failed")
        return await response(scope, receive, send)

    return with_shortcut


async def _as_problem(request: Request, error: Exception) -> Response:
    problem, extra_headers = _classified(request, error), getattr(error, "headers", None) or {}
    if request.scope["path"].startswith(ROOT):
        problem, for_sdks = in_replicates_terms(request, problem)
        extra_headers = {**extra_headers, **for_sdks}
    status, body, headers = asgi.problem(problem)
    response = Response(body, status, extra_headers, asgi.PROBLEM_TYPE.decode())
    response.raw_headers += headers
    return response


def _classified(request: Request, error: Exception) -> Refusal | Unavailable:
    match error:
        case Refusal():
            return error
        case Unavailable():
            log.warning("Refused a request: %s", error)
            return error
        case BadData():
            return Refusal(400, "invalid_request", str(error))
        case RequestValidationError():
            problems = (f"`{problem['loc'][-1]}`: {problem['msg']}." for problem in error.errors())
            return Refusal(400, "invalid_request", " ".join(problems))
        case HTTPException():
            routes = "docs/facade.md" if request.scope["path"].startswith(ROOT) else "/openapi.json"
            detail = f"{error.detail}: {request.method} {request.url.path[:200]}. The routes are in {routes}."
            return Refusal(error.status_code, HTTPStatus(error.status_code).name.lower(), detail)
    return Refusal(500, "internal_error", "Something failed on our side. The log has the details.")
