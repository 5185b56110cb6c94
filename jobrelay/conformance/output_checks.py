"""Checks that a paid result is kept, whatever its shape and however its host behaves."""

from collections.abc import Iterable

import msgspec

from jobrelay.conformance.trial import NO_FILES, Script, Trial, expect, require
from jobrelay.schemas.views import Job
from jobrelay.sim.outputs import DATA_LIKE_TEXTS

NAMES = ("style.safetensors", "my song.png", "captions.srt")
MISSING_SECONDS = 1


async def presigned_links(trial: Trial) -> None:
    script = _downloads(trial, 2)
    require(not trial.traits.keyed_files, "its files have no links")
    job = await trial.completes(await trial.submit({**script, "presigned": True}))
    expect("The output has a link of the provider's", f"{trial.sim.url}/" in _text_of(job), False)


async def file_names(trial: Trial) -> None:
    script = _downloads(trial, len(NAMES))
    require(not (trial.traits.keyed_files and trial.traits.fixed_output), "its files have no names")
    # A presigned link has no file name, so the name comes from a header.
    for presigned in (False, True):
        for names in [(name,) for name in NAMES[:2]] if trial.traits.one_file else [NAMES]:
            job = await trial.completes(await trial.submit({**script, "names": names, "presigned": presigned}))
            expect("The files' names", tuple(it.name for it in job.output_assets), names)


async def one_file_gone(trial: Trial) -> None:
    script = _downloads(trial, 4)
    require(not trial.traits.one_file, "a job makes one file")
    job = await trial.completes(await trial.submit({**script, "gone": [1]}))
    expect("Why the file was lost", [it.code for it in job.files_lost], ["output_expired"])
    expect("The output has a link of the provider's", f"{trial.sim.url}/" in _text_of(job), False)
    _expect_one_download_each(trial, job, (0, 2, 3))


async def files_missing_at_first(trial: Trial) -> None:
    script = _downloads(trial, 2)
    trial.faults.file_404, trial.faults.missing_seconds = 1, MISSING_SECONDS
    job = await trial.completes(await trial.submit(script))
    expect("Files that answered 404", trial.sim.injected["file_404"], len(job.output_assets))
    _expect_one_download_each(trial, job, range(len(job.output_assets)))


async def job_missing_at_first(trial: Trial) -> None:
    require(trial.traits.can_read, "the provider has no status call")
    trial.faults.missing_webhook, trial.faults.read_404, trial.faults.missing_seconds = 1, 1, MISSING_SECONDS
    await trial.completes(await trial.submit(), polling=True)
    expect("Jobs whose reads answered 404", trial.sim.injected["read_404"], 1)


async def trickling_download(trial: Trial) -> None:
    """The first download would take hours, and the next one is quick."""

    async def trickles() -> int:
        return trial.sim.injected["trickling_file"]

    script = _downloads(trial, 1)
    trial.faults.trickling_file = 1
    job = await trial.submit(script)
    await trial.eventually(job, "a download to begin", trickles)
    trial.faults.trickling_file = 0
    await trial.completes(job)


async def links_in_answers(trial: Trial) -> None:
    require(not trial.traits.fixed_output, "its output has no text")
    for shape in ("linked_tokens", "cited"):
        job = await trial.completes(await trial.submit({"shape": shape}))
        link = trial.sim.page_url(trial.sim.jobs[job.provider_job_id or ""])
        expect("The link is still in the output", link in _text_of(job), True)


async def text_like_a_file(trial: Trial) -> None:
    require(not trial.traits.fixed_output, "its output has no text")
    output = _text_of(await trial.completes(await trial.submit({"shape": "data_like_text"})))
    expect("Texts that changed", [it for it in DATA_LIKE_TEXTS if msgspec.json.encode(it).decode() not in output], [])


async def odd_values(trial: Trial) -> None:
    """Odd values are sent first in a webhook, if the provider has any, and then in a status read."""
    script = {"nan_metric": True, "cut_logs": True}
    await trial.completes(await trial.submit(script))
    if trial.traits.has_webhooks and trial.traits.can_read:
        trial.faults.missing_webhook = 1
        await trial.completes(await trial.submit(script), polling=True)


def _downloads(trial: Trial, count: int) -> Script:
    """Script a job with `count` files to download, or with one if the provider cannot make several."""
    traits = trial.traits
    require(not traits.no_files, NO_FILES)
    require(traits.keyed_files or not traits.inline_files, "its files come only inside its results")
    if traits.one_file:
        return {}
    return {"files": count, "shape": "list"} if traits.inline_files else {"files": count}


def _expect_one_download_each(trial: Trial, job: Job, indexes: Iterable[int]) -> None:
    downloads = trial.sim.jobs[job.provider_job_id or ""].whole_downloads
    expect("Whole downloads of each file", dict(downloads), dict.fromkeys(indexes, 1))


def _text_of(job: Job) -> str:
    return msgspec.json.encode(job.output).decode()
