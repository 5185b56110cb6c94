"""DBOS: two uvicorn processes on the PostgreSQL server that jobrelay uses."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from bench import programs
from bench.load import Target
from bench.processes import Program, running
from bench.systems.base import Serving, Setting, System
from bench.systems.uvicorn import uvicorn_command
from jobrelay.local.ports import LOOPBACK, free_port, is_listening

PROCESSES = 2


@contextmanager
def serve(setting: Setting) -> Iterator[Serving]:
    """Each has a port of its own: workers that share one take unequal shares of long-lived connections."""
    python, topic = programs.peer_python("dbos"), setting.rig.topics.create(setting.completions_topic)
    workers: dict[str, Program] = {}
    with ExitStack() as stack:
        for number in range(1, PROCESSES + 1):
            port = free_port()
            variables = setting.peer_variables(topic, f"http://{LOOPBACK}:{port}/webhooks/{{key}}")
            command = uvicorn_command(python, "bench.peers.dbos_app:app", port)
            worker = stack.enter_context(running(f"DBOS {number}", command, setting.space.folder, variables))
            worker.wait_for(lambda port=port: is_listening(port), "listen")
            workers[f"{LOOPBACK}:{port}"] = worker
        yield Serving(Target([*workers], [*workers], "/jobs/{key}"), {it.name: it.pid for it in workers.values()})


DBOS = System("DBOS", 100, serve)
