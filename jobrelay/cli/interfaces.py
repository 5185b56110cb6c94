"""What the api role serves."""

from starlette.types import ASGIApp, Receive, Scope, Send

from jobrelay.api.app import create_app
from jobrelay.api.sending import send_asset
from jobrelay.service.services import Services


def caller_interfaces(services: Services) -> ASGIApp:
    # A tenth of a second to import, which other roles need not pay.
    from jobrelay.console.app import create_console
    from jobrelay.console.templating import ROOT

    api, console = create_app(services), create_console(services, send_asset)
    below_root = f"{ROOT}/"

    async def by_path(scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        await (console if path == ROOT or path.startswith(below_root) else api)(scope, receive, send)

    return by_path
