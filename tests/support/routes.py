"""The routes of the applications in this process, for tests that must try every one."""

from contextlib import contextmanager
from unittest.mock import patch

from fastapi.routing import iter_route_contexts
from starlette.routing import Router


@contextmanager
def recording_routers():
    """Every router that is made meanwhile, and so that of each application in a process."""
    made, construct = [], Router.__init__
    with patch.object(
        Router, "__init__", lambda self, *it, **named: made.append(self) or construct(self, *it, **named)
    ):
        yield made


def routes_of(routers):
    routes = [route for router in routers for route in iter_route_contexts(router.routes)]
    return {(method, route.path_format) for route in routes for method in route.methods}
