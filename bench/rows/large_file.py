"""One large file copied into S3 and hashed."""

import shlex
import time

import orjson

from bench import programs
from bench.checks import expect
from bench.processes import MEGABYTE, running
from bench.profiles import profiled
from bench.rig import Rig
from bench.standard_job import Trial, attached, open_setting
from bench.stores import PREFIX, Bucket, bucket
from bench.systems.base import Setting
from bench.systems.relay import JOBRELAY
from bench.tables import Runs, print_rates, print_ratios

FILE_BYTES = 1_000_000_000
WARM_UP_BYTES = 20_000_000  # Enough to go in parts.
CURL = "curl | sha256sum"


def run(rig: Rig) -> None:
    size, results = rig.options.count(FILE_BYTES, least=WARM_UP_BYTES), {}
    print(f"\nA file of {size // MEGABYTE:,} MB")
    with (
        open_setting(rig, bucket) as setting,
        JOBRELAY.serve(setting) as serving,
        attached(JOBRELAY, setting, serving) as trial,
    ):
        _round(trial, WARM_UP_BYTES, timed=False)
        for _ in range(rig.options.repeats):
            for name, rate in _round(trial, size, timed=True).items():
                results.setdefault(name, Runs()).add(rate, {})
    print_rates("MB a second", results)
    print_ratios(results, {("jobrelay", CURL): 0.8})


def _round(trial: Trial, size: int, timed: bool) -> dict[str, float]:
    """jobrelay's time runs from the webhook to the completion event. curl then copies the same file."""
    setting, store = trial.setting, trial.setting.store
    earlier = set(setting.driver.bills())
    with profiled(setting.rig.options.profile if timed else None, "large-file", trial.pids):
        (latency_ms,) = setting.driver.jobs(0, in_flight=1, file_bytes=size).latency_ms
    seconds = {"jobrelay": latency_ms / 1000}
    new = set(setting.driver.bills()) - earlier
    expect("Bills for one job", len(new), 1)
    (bill,) = new
    jobs = [orjson.loads(record.value())["data"] for record in setting.rig.topics.read(setting.completions_topic)]
    announced = [it["sha256"] for job in jobs if job["provider_job_id"] == bill.id for it in job["output_assets"]]
    expect("The hashes that jobrelay announced", announced, [bill.sha256])
    _check_and_remove("jobrelay", store, bill.sha256)
    if setting.rig.options.wants(CURL):
        seconds[CURL], digest = _curl(setting, f"http://{setting.driver.address}/files/{bill.id}/output.png", size)
        expect("The hash that sha256sum printed", digest, bill.sha256)
        _check_and_remove(CURL, store, bill.sha256)
    return {name: size / MEGABYTE / spent for name, spent in seconds.items()}


def _curl(setting: Setting, url: str, size: int) -> tuple[float, str]:
    """One streamed PUT to a presigned URL, which spares the server the work of parts and of a signed body."""
    target = setting.store.client.presigned_put_object(setting.store.name, f"{PREFIX}curl")
    curl = [str(programs.curl()), "--disable", "--silent", "--show-error", "--fail"]
    upload = [*curl, "-T", "-", "-H", f"Content-Length: {size}", "-H", "Transfer-Encoding:", target]
    hasher = shlex.quote(str(programs.sha256sum()))
    # Through a descriptor and not a process substitution, so that the shell waits for both branches.
    script = f"{{ {shlex.join([*curl, url])} | tee /dev/fd/3 | {shlex.join(upload)} >&2; }} 3>&1 | {hasher}"
    with running(CURL, ["bash", "-o", "pipefail", "-c", script], setting.space.folder) as pipeline:
        status = pipeline.process.wait(600)
        seconds = time.monotonic() - pipeline.started_at
        if status != 0:
            raise pipeline.failure(f"exited with {status}")
        return seconds, pipeline.log.read_text().split()[0]


def _check_and_remove(name: str, store: Bucket, sha256: str) -> None:
    keys = store.keys()
    expect(f"The hashes of what {name} stored", [store.sha256(key) for key in keys], [sha256])
    store.client.remove_object(store.name, keys.pop())
