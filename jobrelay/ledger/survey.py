"""Learns each model's run times and each account's load from the ledger, and hands them to `decide`.

It reads what ended jobs have on their rows anyway, so no job's transaction does any work for it. Nothing here needs to
be exact: an end that is missed is one sample less.
"""

from collections import defaultdict
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from random import Random

from jobrelay.ledger.batch import as_json
from jobrelay.ledger.database import Database
from jobrelay.ledger.ledger import Ledger
from jobrelay.lifecycle.run_times import Outlook, RunTimes, Samples

SURVEY_SECONDS = 1.5
# A job's end bears the time at which its transaction began, and shows only once that has committed.
COMMIT_TIME = timedelta(seconds=0.5)
ENDS_MAX = 2000
# A process remembers this many models of each account.
MODELS_MAX = 2000


async def take_survey(database: Database) -> bool:
    """A step for `keep_up`, as `Outlooks.renew` is. Neither leaves work waiting, so both return False."""
    for since, until in await database.rows("take_survey", seconds=SURVEY_SECONDS):
        ended = await database.rows(
            "new_run_times", since=since - COMMIT_TIME, until=until - COMMIT_TIME, limit=ENDS_MAX
        )
        models, chance = [], Random()
        for provider, model, new, seconds, recent_jobs, idle_seconds in ended:
            samples = Samples(seconds, recent_jobs)
            samples.add(new, idle_seconds, chance)
            models.append(
                {"provider": provider, "model": model, "seconds": samples.seconds, "recent_jobs": samples.recent_jobs}
            )
        if models:
            await database.rows("keep_run_times", models=as_json(models))
    return False


class Outlooks:
    """Keeps this process's policies up to date with the surveys."""

    def __init__(self, ledger: Ledger, reads_per_second: Mapping[str, float]) -> None:
        self._ledger = ledger
        self._reads_per_second = reads_per_second
        self._run_times: defaultdict[str, dict[str, RunTimes]] = defaultdict(dict)
        self._learned_at = datetime.fromtimestamp(0, UTC)

    async def renew(self) -> bool:
        database = self._ledger.database
        ((counts,),) = await database.rows("surveyed_counts")
        changed = await database.rows("changed_run_times", since=self._learned_at, limit=MODELS_MAX)
        for provider, model, seconds, learned_at in changed:
            self._learned_at, models = learned_at, self._run_times[provider]
            models.pop(model, None)  # The oldest then comes first.
            if known := RunTimes.of(seconds):
                models[model] = known
            if len(models) > MODELS_MAX:
                del models[next(iter(models))]
        for provider, rate in self._reads_per_second.items():
            jobs, awaited = (counts or {}).get(provider, (0, 0))
            self._ledger.set_outlook(provider, Outlook.of(dict(self._run_times[provider]), rate, jobs, awaited))
        return False


async def open_jobs_among(database: Database, job_ids: list[str], providers: list[str]) -> list[str]:
    return [it for (it,) in await database.rows("open_jobs_among", job_ids=job_ids, providers=providers)]
