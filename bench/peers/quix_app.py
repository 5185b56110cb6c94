"""Quix Streams keeps the first event of each job and state: exactly once, with local state, to a topic."""

import argparse
import gc
from typing import Any

from quixstreams import Application, State

parser = argparse.ArgumentParser()
for name in ("kafka", "source", "group"):
    parser.add_argument(name)
parser.add_argument("events", type=int, help="stop after this many")
parser.add_argument("commit_seconds", type=float)
given = parser.parse_args()

app = Application(
    broker_address=given.kafka,
    consumer_group=given.group,
    auto_offset_reset="earliest",
    processing_guarantee="exactly-once",
    commit_interval=given.commit_seconds,
    state_dir=given.group,
    loglevel="WARNING",
    # The default idles a second whenever the local queue has filled.
    consumer_extra_config={"enable.metrics.push": False, "fetch.queue.backoff.ms": 10},
    producer_extra_config={"enable.metrics.push": False},
)
events_left = given.events


def is_first(event: dict[str, Any], state: State) -> bool:
    global events_left
    events_left -= 1
    if events_left == 0:
        app.stop()
    seen, reached = state.get_bytes("seen", b""), event["observation"]["state"].encode()
    if reached in seen:
        return False
    state.set_bytes("seen", b"%b %b" % (seen, reached))
    return True


app.dataframe(app.topic(given.source)).filter(is_first, stateful=True).to_topic(app.topic(f"{given.group}.out"))
gc.freeze()
gc.set_threshold(50_000)
app.run()
