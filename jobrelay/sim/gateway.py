"""The gateway in front of a provider's API. It answers in its own format, and the provider never sees the call."""

from aiohttp import web

from jobrelay.sim.dice import Dice

_PAGE = "<!DOCTYPE html><html><head><title>{0}</title></head><body><h1>{0}</h1></body></html>"


def gateway_answer(dice: Dice) -> web.Response | None:
    """None lets the call through."""
    faults = dice.faults
    if faults.outage:
        dice.injected["outage"] += 1
        return web.Response(status=faults.outage, text=_PAGE.format("Service unavailable"), content_type="text/html")
    if faults.gateway_403 is None:
        return None
    dice.injected["gateway_403"] += 1
    if faults.gateway_403 == "text":
        return web.Response(status=403, text="error code: 1020")
    return web.Response(status=403, text=_PAGE.format("You have been blocked"), content_type="text/html")
