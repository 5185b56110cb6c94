"""What one caller is shown of jobs.

A token's views are built anew from the fields that are named here. So a field or a filter that is added later stays
hidden from browsers until someone names it.
"""

from msgspec import Raw
from msgspec.structs import asdict, replace

from jobrelay.ledger.reads import JobFilter
from jobrelay.schemas.groups import Group
from jobrelay.schemas.records import JobError, JobRecord, LostFile
from jobrelay.schemas.render import relinked
from jobrelay.schemas.requests import Detail
from jobrelay.schemas.views import ApiKey, Asset, Job, JobEvent, LiveOutput, Timeline, Waiting
from jobrelay.service.access import TokenCaller, not_for_tokens, visible_tenant
from jobrelay.service.assets import Assets

# Any other filter would let a browser guess at what it is not shown.
_TOKEN_FILTERS = {"tenant", "states", "group", "action", "since", "until"}
_NO_FILTER = asdict(JobFilter())


class Viewer:
    def __init__(self, caller: ApiKey, assets: Assets, wants_links: bool) -> None:
        self.caller = caller
        self._assets = assets
        self._grant = caller.grant if isinstance(caller, TokenCaller) else None
        self._wants_links = wants_links or self._grant is not None

    def sees(self, detail: Detail) -> bool:
        return self._grant is None or detail in self._grant.show

    def narrowed(self, wanted: JobFilter) -> JobFilter | None:
        """Limit a filter to the caller's own jobs. None means that it matches none of them."""
        wanted, grant = replace(wanted, tenant=visible_tenant(self.caller, wanted.tenant)), self._grant
        if grant is None:
            return wanted
        used = {name for name, value in asdict(wanted).items() if value and value != _NO_FILTER[name]}
        if refused := used - _TOKEN_FILTERS - ({"user"} if grant.user else set()):
            raise not_for_tokens(f"filter by `{min(refused)}`")
        if wanted.user not in (None, grant.user) or (grant.group and wanted.group not in (None, grant.group)):
            return None
        return replace(wanted, job_ids=grant.job_ids, user=grant.user, group=grant.group or wanted.group)

    def job(self, job: JobRecord, view: Job) -> Job:
        if self._wants_links and job.assets:
            view = self._with_links(job, view)
        return view if self._grant is None else self._for_browser(view, self._grant.user)

    def event(self, event: JobEvent) -> JobEvent | None:
        if self._grant is None:
            return event
        return JobEvent(event.id, event.at, "state", event.state, event.source, "") if event.kind == "state" else None

    def timeline(self, timeline: Timeline) -> Timeline:
        if self._grant is None:
            return timeline
        return Timeline([shown for event in timeline.events if (shown := self.event(event))], [], 0)

    def live(self, now: LiveOutput) -> LiveOutput:
        return now if self.sees("logs") else LiveOutput(now.output, None, now.progress)

    def require_group(self, name: str) -> None:
        """A user's token reads no group, because a group may hold other users' jobs."""
        if self._grant and self._grant.group != name:
            raise not_for_tokens("read this group")

    def group(self, group: Group) -> Group:
        if self._grant is None:
            return group
        return Group(
            group=group.group,
            tenant="",
            jobs=group.jobs,
            states=group.states,
            cost=group.cost if self.sees("cost") else None,
            closed_at=group.closed_at,
            ended_at=group.ended_at,
        )

    def _with_links(self, job: JobRecord, view: Job) -> Job:
        made_at = job.row.finished_at or job.row.created_at
        links = {asset.asset_id: self._assets.ready_link(asset, made_at) for asset in job.assets}
        return replace(
            view,
            output=Raw(relinked(job.row.output or "null", links)),
            output_url=next((links[asset.asset_id] for asset in job.assets if asset.position is None), None),
            output_assets=[replace(asset, url=links[asset.asset_id]) for asset in view.output_assets],
        )

    def _for_browser(self, job: Job, user: str | None) -> Job:
        """Hidden fields are empty and not absent, so that a client reads a job the same way with a key or a token."""
        sees_errors, sees_model, sees_cost = self.sees("errors"), self.sees("model"), self.sees("cost")
        return Job(
            job_id=job.job_id,
            tenant="",
            state=job.state,
            attempt=job.attempt,
            provider=job.provider if sees_model else "",
            model=job.model if sees_model else "",
            route=job.route if sees_model else None,
            provider_job_id=None,
            provider_status=None,
            request_key="",
            source=None,
            action=job.action,
            superseded=job.superseded,
            user=user,
            group=job.group,
            metadata=job.metadata if self.sees("metadata") else {},
            usage=job.usage if sees_cost else None,
            cost=job.cost if sees_cost else None,
            output=job.output,
            output_url=job.output_url,
            output_assets=[file_for_browser(asset, asset.url) for asset in job.output_assets],
            error=job.error if sees_errors or not job.error else JobError(job.error.code, "The job failed."),
            files_lost=job.files_lost
            if sees_errors
            else tuple(LostFile(file.path, file.code, "The file was not kept.") for file in job.files_lost),
            waiting=job.waiting and Waiting(job.waiting.on, job.waiting.next_try_at, None),
            retry_of=job.retry_of,
            corrects=job.corrects,
            cancel_requested=job.cancel_requested,
            deadline_at=job.deadline_at,
            created_at=job.created_at,
            finished_at=job.finished_at,
            erased_at=job.erased_at,
        )


def file_for_browser(asset: Asset, link: str) -> Asset:
    return Asset(asset.asset_id, link, "", asset.content_type, asset.size, asset.sha256, asset.name)
