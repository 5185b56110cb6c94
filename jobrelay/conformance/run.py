"""The conformance suite, in an installation that lasts only as long as it runs."""

import asyncio
import tempfile
from pathlib import Path

from jobrelay.client import AsyncClient
from jobrelay.conformance.subjects import Subject
from jobrelay.conformance.suite import Result, Suite
from jobrelay.local.server import Report
from jobrelay.runtime.loops import until_stopped
from jobrelay.schemas.errors import JobrelayError
from jobrelay.server.dev import Installation, local_installation
from jobrelay.server.process import Process, run_to_end, stop_on_signals
from jobrelay.settings.loading import load_settings


def run_suite(subject: Subject, wait_seconds: float, tell: Report) -> list[Result]:
    with tempfile.TemporaryDirectory(prefix="jobrelay-conformance-") as folder:
        config = Path(folder, "jobrelay.toml")
        config.write_text('log_level = "error"\n')
        with local_installation(config, Path(folder), 0, {}, tell) as installation:
            return run_to_end(_run(installation, config, Suite(subject, wait_seconds)))


async def _run(installation: Installation, config: Path, suite: Suite) -> list[Result]:
    stop, url = stop_on_signals(), installation.settings.local_url
    async with suite:
        # The accounts are known only now that their simulators have ports.
        config.write_text(suite.settings_file(), encoding="utf-8")
        settings = load_settings(config, installation.variables | {"JOBRELAY_PUBLIC_URL": url})
        async with Process(settings) as process, AsyncClient(url, installation.api_key) as client:
            serving = asyncio.create_task(process.run(installation.listener, stop, lambda: None))
            serving.add_done_callback(lambda _: stop.set())
            checking = asyncio.create_task(suite.run(settings, client))
            try:
                has_finished = await until_stopped(checking, stop)
            finally:
                stop.set()
                await serving
    if not has_finished:
        raise JobrelayError("The suite was stopped before its end.")
    return checking.result()
