"""An application that submits, repeats and cancels, and retries every request until it is answered."""

import asyncio
import random
from collections import Counter
from contextlib import asynccontextmanager

import aiohttp

from tests.chaos import money
from tests.support.waiting import eventually

# By a job's number, in every fifty.
SCRIPTS = {
    3: {"presigned": True},
    7: {"status": "failed"},
    11: {"files": 3, "names": ["my song.png", "style.safetensors", "captions.srt"]},
    13: {"files": 3, "shape": "nested"},
    17: {"files": 4, "gone": [1]},
    19: {"shape": "linked_tokens"},
    23: {"shape": "text"},
    29: {"shape": "cited"},
    31: {"run_seconds": 2},
    37: {"shape": "data_like_text"},
    41: {"nan_metric": True},
    43: {"cut_logs": True},
}
CANCELED = 31
REPEAT_CHANCE = 0.1
FILE_BYTES = 4096


class Application:
    def __init__(self, relay):
        self.answers = {}  # Each key's job ids, as the API gave them.
        self.refused, self.closed_groups = set(), set()
        self._group_sizes = Counter()
        self._url = relay.url
        self._may_create, self._creates_open = asyncio.Event(), 0
        self._may_create.set()
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {relay.api_key}"},
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=4),  # Shorter than some faults, so that it gives up on slow creates.
        )

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exception):
        await self._session.close()

    @asynccontextmanager
    async def no_creates(self):
        """Every create so far has its answer, and no other begins. The jobs themselves go on."""
        self._may_create.clear()
        try:
            await eventually(lambda: self._creates_open == 0, 120)
            yield
        finally:
            self._may_create.set()

    async def run_job(self, number):
        script = {"file_bytes": FILE_BYTES, **SCRIPTS.get(number % 50, {})}
        body = {**money.fields_for(number), "input": {"prompt": f"job {number}", "sim": script}}
        key, dice = f"key-{number}", random.Random(number)
        copies = 2 if dice.random() < REPEAT_CHANCE else 1
        await self._may_create.wait()
        self._creates_open += 1
        jobs = await asyncio.gather(*(self._post("/v1/jobs", body, {"Idempotency-Key": key}) for _ in range(copies)))
        if group := body.get("group"):
            self._group_sizes[group] += 1
            if self._group_sizes[group] == len(money.GROUPED):
                await self._post(f"/v1/groups/{group}/close", None, {})
                self.closed_groups.add(group)
        self._creates_open -= 1
        if job_ids := {job["job_id"] for job in jobs if job.get("code") != "budget_exceeded"}:
            self.answers[key] = job_ids
        else:
            self.refused.add(key)
        if number % 50 == CANCELED:
            await asyncio.sleep(dice.uniform(0, 3) ** 2 / 3)
            await self._post(f"/v1/jobs/{jobs[0]['job_id']}/cancel", None, {})

    async def _post(self, path, body, headers):
        while True:
            try:
                async with self._session.post(self._url + path, json=body, headers=headers) as response:
                    if response.status != 503:
                        assert response.status in (200, 201, 402), await response.text()
                        return await response.json()
            except (aiohttp.ClientError, TimeoutError):
                pass
            await asyncio.sleep(0.5)
