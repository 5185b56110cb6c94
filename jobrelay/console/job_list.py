"""Lists of jobs, filtered or searched. A list of one user's or one group's jobs leads with that user or group."""

from contextlib import suppress
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import asdict
from starlette.responses import Response

from jobrelay.console.context import Context
from jobrelay.console.filters import Filters, Paging
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.records import AssetRow
from jobrelay.schemas.views import Job
from jobrelay.service.access import visible_tenant


class Search(Struct, frozen=True):
    q: Annotated[str, Meta(max_length=1024, pattern=r"^[^\x00]*$")] = ""


async def show(context: Context) -> Response:
    filters, cursor = context.query(Filters), context.query(Paging).cursor
    selection, settings, caller = filters.selection(), context.services.settings, context.caller
    jobs = await context.browsing.page(caller, selection, cursor)
    return await context.page(
        "jobs",
        jobs=jobs,
        counts=await context.browsing.counts(caller, selection),
        filters=asdict(filters),
        selection=selection,
        cursor=cursor,
        providers=[name for name, it in settings.providers.items() if caller.operator or it.serves(caller.tenant)],
        **await _owners(context, filters, jobs.items),
    )


async def _owners(context: Context, filters: Filters, jobs: list[Job]) -> dict[str, Any]:
    """A name means a user or a group only within a tenant, so the filter or the listed jobs must settle on one."""
    services, found = context.services, dict[str, Any](group=None, user=None, budget=None, spent=None)
    tenants = {it} if (it := visible_tenant(context.caller, filters.tenant)) else {job.tenant for job in jobs}
    if len(tenants) != 1:
        return found
    (tenant,) = tenants
    if filters.group:
        with suppress(Refusal):  # No job has it.
            found["group"] = await services.groups.get(tenant, filters.group)
    if filters.user:
        found["user"] = {"tenant": tenant, "user": filters.user}
        found["spent"] = next(iter((await services.spending.report((), None, None, tenant, filters.user)).items), None)
        with suppress(Refusal):  # The user has none.
            found["budget"] = await services.spending.budget(tenant, filters.user)
    return found


async def search(context: Context) -> Response:
    text, site = context.query(Search).q.strip(), context.site
    if not text:
        return site.go_to("jobs")
    found = await context.browsing.search(context.caller, text)
    if isinstance(found, AssetRow):
        return await context.page("search", text=text, jobs=[], upload=found)
    for field in ("user", "group"):
        if found and all(getattr(job, field) == text for job in found):
            return site.go_to("jobs", **{field: text})
    if len(found) == 1:
        job_id = found[0].job_id
        return site.go_to("reviews", text) if text.startswith(f"rev_{job_id[4:]}") else site.go_to("jobs", job_id)
    return await context.page("search", text=text, jobs=found, upload=None)
