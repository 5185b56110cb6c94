"""What the api role serves."""

from starlette.types import ASGIApp

from jobrelay.api.app import create_app
from jobrelay.service.services import Services


def caller_interfaces(services: Services) -> ASGIApp:
    return create_app(services)
