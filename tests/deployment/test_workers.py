import signal
import sys
from pathlib import Path

import psutil
import pytest

from jobrelay.local.child import is_alive
from jobrelay.local.ports import is_listening
from tests.support.waiting import eventually


def two_workers(**limits):
    """The command for `serve --workers 2`, with other limits in the parent."""
    changes = "".join(f"supervisor.{name} = {value}; " for name, value in limits.items())
    imports = "import sys; from jobrelay.cli import main; from jobrelay.server import supervisor"
    return [sys.executable, "-c", f"{imports}; {changes}sys.argv += ['--workers', '2']; main.main()"]


def workers_of(node):
    return set(filter(is_alive, node.usage.children()))


@pytest.mark.faults
async def test_workers_share_a_port_are_replaced_and_finish_their_work_on_sigterm(idle_relay):
    relay = idle_relay
    node = await relay.spawn(command=two_workers())
    first, second = workers_of(node)
    (folder,) = {Path(worker.environ()["PROMETHEUS_MULTIPROC_DIR"]) for worker in (first, second)}
    for worker in (first, second):
        assert node.port in [it.laddr.port for it in worker.net_connections() if it.status == psutil.CONN_LISTEN]

    gauge = folder / f"gauge_livesum_{first.pid}.db"
    gauge.touch()
    first.kill()
    await eventually(lambda: f"Worker {first.pid} was killed by signal 9. Starting another." in node.log.read_text())
    assert not gauge.exists()
    (third,) = await eventually(lambda: workers_of(node) - {second})
    await relay.assert_promises(await relay.submit_many(10))

    relay.sim.faults.update({"slow_create": 1, "slow_seconds": 2, "missing_webhook": 1})
    job = await relay.submit()
    await eventually(lambda: len(relay.calls("create")) == 11)
    second.terminate()  # As a service manager does, which signals every process.
    third.terminate()
    assert await node.terminate() == 0
    assert await relay.sql("SELECT provider_job_id IS NOT NULL FROM jobs WHERE job_id = %s", job.job_id) == [(True,)]
    assert not (is_alive(second) or is_alive(third) or folder.exists() or "Traceback" in node.log.read_text())


@pytest.mark.faults
async def test_workers_end_with_a_killed_parent_and_a_wrong_setup_ends_them_all(idle_relay):
    relay = idle_relay
    node = await relay.spawn(["receiver"], command=two_workers())
    workers = workers_of(node)
    (folder,) = {Path(worker.environ()["PROMETHEUS_MULTIPROC_DIR"]) for worker in workers}
    node.kill()
    await eventually(lambda: not (any(map(is_alive, workers)) or is_listening(node.port)))
    assert len(workers) == 2 and not folder.exists()

    await relay.sql("INSERT INTO migrations (number, name) VALUES (9999, 'from the future')")
    said = (await relay.command("serve", "--workers", 2, "--port", 0, expect=1)).stderr
    assert "newer than this release" in said and "before it was ready" in said and "Listening" not in said


@pytest.mark.long
async def test_a_stuck_worker_is_killed_and_too_many_deaths_end_the_parent(idle_relay):
    node = await idle_relay.spawn(["receiver"], command=two_workers(SILENT_SECONDS_MAX=5, DEATHS_PER_WORKER_MAX=1))
    frozen, _ = workers_of(node)
    frozen.suspend()
    await eventually(lambda: f"Worker {frozen.pid} was killed" in node.log.read_text())
    assert f"Worker {frozen.pid} is stuck" in node.log.read_text()

    for worker in await eventually(lambda: len(workers_of(node)) == 2 and workers_of(node)):
        worker.kill()
    await node.exit_within(30)
    assert node.child.returncode == 1 and "That makes 3 in 60 seconds" in node.log.read_text()


@pytest.mark.long
async def test_a_second_signal_ends_the_wait_for_workers(idle_relay):
    node = await idle_relay.spawn(["receiver"], command=two_workers())
    frozen, other = workers_of(node)
    frozen.suspend()
    node.child.send_signal(signal.SIGINT)
    await eventually(lambda: not is_alive(other))
    node.child.send_signal(signal.SIGINT)
    await node.exit_within(15)
    assert node.child.returncode == 0 and not is_alive(frozen)
