"""Quix Streams, deduplicating a backlog in one process."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager

import orjson

from bench import programs
from bench.backlog import STATUSES, Backlog
from bench.checks import expect
from bench.processes import Program, running

QUIX = "Quix Streams"


@contextmanager
def deduplicating(backlog: Backlog, commit_seconds: float) -> Iterator[tuple[Program, str]]:
    """The process, which ends by itself at the log's end, and its consumer group. Checks its output afterwards."""
    python, setting = programs.peer_python("quix"), backlog.relay.setting
    topics, group = setting.rig.topics, f"{setting.space.name}.quix{secrets.token_hex(4)}"
    output = topics.create(f"{group}.out")
    arguments = [topics.bootstrap_servers, backlog.relay.events_topic, group, backlog.events, commit_seconds]
    with running(QUIX, [python, "-m", "bench.peers.quix_app", *arguments], setting.space.folder) as program:
        yield program, group
        program.finish()
    kept = [(record.key(), orjson.loads(record.value())["observation"]["state"]) for record in topics.read(output)]
    wanted = backlog.jobs * len(set(STATUSES))
    expect(f"Events that {QUIX} kept, and distinct ones", (len(kept), len(set(kept))), (wanted, wanted))
    topics.delete_all(group)
