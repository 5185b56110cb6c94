"""Acme takes jobs in a region, and calls an unsigned webhook at each one's end."""

from urllib.parse import quote

import msgspec

from jobrelay.adapters import Adapter, Observation, Order, ProviderJob, Record, Traits, payloads

STATES = {"WAITING": "queued", "BUSY": "running", "DONE": "completed", "BROKEN": "failed", "STOPPED": "canceled"}


class Job(msgspec.Struct):
    id: str
    state: str
    files: msgspec.Raw = payloads.NULL
    problem: object = None


class AcmeAdapter(Adapter):
    title = "Acme"
    traits = Traits(base_url="https://api.acme.example", asset_hosts=("files.acme.example",), webhooks_are_hints=True)

    async def create(self, order: Order) -> Record:
        body = {
            "model": order.model,
            "region": self.options.get("region", "eu"),
            "input": msgspec.Raw(order.input),
            "notify": order.webhook_url,
        }
        return self.record(await self.call("POST", "/jobs", msgspec.json.encode(body)))

    async def read(self, job: ProviderJob) -> Record:
        return self.record(await self.call("GET", f"/jobs/{quote(job.id, safe='')}"), job)

    async def cancel(self, job: ProviderJob) -> None:
        await self.call("POST", f"/jobs/{quote(job.id, safe='')}/stop")

    def parse(self, payload: bytes) -> Record:
        job, payload = payloads.decoded(payload, msgspec.json.Decoder(Job).decode, "a job of Acme's")
        seen = Observation(
            provider_job_id=payloads.checked_id(job.id),
            status=payloads.label(job.state),
            state=STATES.get(job.state),
            output=payloads.output_text(job.files) if job.state == "DONE" else None,
            error=payloads.message(job.problem),
        )
        return Record(seen, payload)
