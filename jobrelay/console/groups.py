"""The list of groups, and closing or canceling one."""

from typing import Literal

from msgspec import Struct
from starlette.responses import Response

from jobrelay.console.context import Context
from jobrelay.console.filters import Paging
from jobrelay.console.notices import Notice, unchanged
from jobrelay.console.templating import counted
from jobrelay.schemas.requests import Label
from jobrelay.schemas.stats import OPEN_STATES
from jobrelay.service.access import require_tenant
from jobrelay.service.browsing import GROUPED_JOBS_READ_MAX


class Order(Struct, frozen=True):
    tenant: Label
    group: Label
    verb: Literal["close", "cancel"]


async def show(context: Context) -> Response:
    cursor = context.query(Paging).cursor
    groups = await context.browsing.groups(context.caller, cursor)
    return await context.page("groups", groups=groups, cursor=cursor, jobs_read_max=GROUPED_JOBS_READ_MAX)


async def act(context: Context) -> Response:
    order, groups = context.fields(Order), context.services.groups
    require_tenant(context.caller, order.tenant)
    before = await groups.get(order.tenant, order.group)
    if before.ended_at or (before.closed_at and order.verb == "close"):
        return context.done(unchanged(f"the group had already {'ended' if before.ended_at else 'been closed'}"))
    if order.verb == "close":
        await groups.close(order.tenant, order.group, None, context.caller)
        return context.done(Notice("You closed the group."))
    await groups.cancel(order.tenant, order.group, None, context.caller)
    open_jobs = counted(sum(before.states[state] for state in OPEN_STATES), "open job")
    return context.done(Notice(f"You closed the group, and asked to cancel its {open_jobs}."))
