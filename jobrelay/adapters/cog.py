"""A Cog server: one model's worker, with no queue and no status call. Only its webhooks tell how a job went."""

from typing import cast
from urllib.parse import quote

import orjson
from msgspec.structs import replace

from jobrelay.adapters.base import Adapter
from jobrelay.adapters.replicate import parse_live_prediction, parse_prediction
from jobrelay.adapters.types import Live, NotNow, Order, ProviderJob, Record, Traits
from jobrelay.net.http import CallFailed, Reply
from jobrelay.schemas.errors import SettingsError
from jobrelay.settings import Settings
from jobrelay.settings.providers import CogSettings

BUSY = 409
BUSY_SECONDS = 0.5


class CogAdapter(Adapter):
    title = "Cog"
    # The deadline is long enough for a training. A job whose last webhook is lost ends only at its deadline.
    traits = Traits(
        creates_per_second=20,
        deadline_seconds=86_400,
        can_read=False,
        run_seconds=("predict_time", 1),
        billed_ends=("completed", "failed", "canceled"),
    )

    def __init__(self, name: str, settings: Settings) -> None:
        has_live = cast(CogSettings, settings.providers[name]).live_output
        self.traits = replace(self.traits, has_live=has_live)
        super().__init__(name, settings)
        if settings.public_url is None:
            raise SettingsError(f"providers.{name} needs public_url: a Cog server reports only by webhook.")

    async def create(self, order: Order) -> Record:
        events = ["start", "output", "logs", "completed"] if self.traits.has_live else ["start", "completed"]
        body = {
            "id": order.reference,
            "input": orjson.Fragment(order.input),
            "webhook": order.webhook_url,
            "webhook_events_filter": events,
        }
        # This call must never be repeated, because a PUT for an id that has finished runs it again.
        reply = await self.call(
            "PUT", f"/predictions/{order.reference}", orjson.dumps(body), {"Prefer": "respond-async"}
        )
        return self.record(reply)

    async def cancel(self, job: ProviderJob) -> None:
        await self.call("POST", f"/predictions/{quote(job.id, safe='')}/cancel")

    def failure(self, reply: Reply) -> CallFailed:
        failure = super().failure(reply)
        return NotNow(str(failure), BUSY_SECONDS) if reply.status == BUSY else failure

    def parse(self, payload: bytes) -> Record:
        """Its bodies are Replicate's, with fewer fields."""
        record = parse_prediction(payload)
        seen = record.observation
        # Cog 0.16 follows a refused upload with `succeeded`, an error and no output.
        state = "failed" if seen.partial and seen.error else seen.state
        seen = replace(seen, state=state, partial=False, expires_at=None)
        return self.with_last_logs(replace(record, observation=seen))

    def parse_live(self, payload: bytes) -> Live:
        return parse_live_prediction(payload)
