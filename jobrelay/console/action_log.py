"""The log of operators' actions."""

from typing import get_args

from msgspec import Struct
from msgspec.structs import asdict
from starlette.responses import Response

from jobrelay.console.context import Context
from jobrelay.console.filters import RowPaging
from jobrelay.schemas.actions import ActionFilter, ActionName
from jobrelay.schemas.requests import Label
from jobrelay.service.browsing import PAGE


class Wanted(Struct, frozen=True):
    action: ActionName | None = None
    subject: Label | None = None
    key_id: Label | None = None
    tenant: Label | None = None


async def show(context: Context) -> Response:
    filters, cursor = asdict(context.query(Wanted)), context.query(RowPaging).cursor
    entries = await context.services.actions.list_actions(context.caller, ActionFilter(**filters), cursor, PAGE)
    return await context.page("action_log", entries=entries, filters=filters, cursor=cursor, names=get_args(ActionName))
