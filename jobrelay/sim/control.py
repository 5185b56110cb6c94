"""Routes under /_sim, for a caller in another process: what was billed, and which faults to inject."""

import asyncio
from collections.abc import Mapping

import msgspec
from aiohttp import web

from jobrelay.schemas.errors import JobrelayError
from jobrelay.sim.dice import Dice
from jobrelay.sim.files import File
from jobrelay.sim.job import Job
from jobrelay.sim.sender import Sender
from jobrelay.sim.server import json_response

# A bill's fields, and the files of its job.
Bill = tuple[dict[str, object], list[File]]


def control_routes(dice: Dice, sender: Sender, jobs: Mapping[str, Job]) -> list[web.RouteDef]:
    def bill(job: Job) -> Bill:
        fields: dict[str, object] = {"id": job.id, "input": job.input, "status": job.status, "webhook": job.webhook}
        indexes = range(len(job.files(job.status)))
        fields |= {
            "fetchable": [job.is_fetchable(index) for index in indexes],
            "whole_downloads": [job.whole_downloads[index] for index in indexes],
            "page_fetches": job.page_fetches,
        }
        return {**fields, "terminal_webhook_at": sender.first_terminal_at.get(job.id)}, job.files(job.status)

    async def report(request: web.Request) -> web.Response:
        injected = dict(dice.injected)
        bills = [bill(job) for job in jobs.values()]
        # Hashing gigabytes takes seconds, during which the simulator must keep answering.
        return json_response({"bills": await asyncio.to_thread(_with_hashes, bills), "faults": injected})

    async def change_faults(request: web.Request) -> web.Response:
        try:
            dice.faults.update(msgspec.json.decode(await request.read(), type=dict[str, object]))
        except (msgspec.DecodeError, JobrelayError) as error:
            return json_response({"detail": str(error)}, 422)
        return json_response(dice.faults)

    return [web.get("/_sim/report", report), web.patch("/_sim/faults", change_faults)]


def _with_hashes(bills: list[Bill]) -> list[dict[str, object]]:
    return [{**fields, "file_sha256s": [file.sha256() for file in files]} for fields, files in bills]
