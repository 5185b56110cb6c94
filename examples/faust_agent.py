"""A Faust agent on the completions topic that ignores aborted events.

BOOTSTRAP_SERVERS=127.0.0.1:9092 python examples/faust_agent.py worker
"""

import os

import faust

TOPIC = os.environ.get("TOPIC", "jobrelay.completions")

app = faust.App(
    f"{TOPIC}.faust-example",
    broker=f"kafka://{os.environ['BOOTSTRAP_SERVERS']}",
    # Faust has no isolation setting. It reads only committed events when this is set and it runs as
    # `worker`; by default, and in an app embedded in another loop, it also shows aborted ones.
    processing_guarantee="exactly_once",
    topic_allow_declare=False,
    topic_disable_leader=True,
    web_enabled=False,
    worker_redirect_stdouts=False,
)


@app.agent(app.topic(TOPIC, key_serializer="raw", value_serializer="json"))
async def on_completion(events):
    async for event in events:
        # After a restart events can come again, so make this step idempotent by event["id"].
        print(event["id"], event["data"]["state"], flush=True)


if __name__ == "__main__":
    app.main()
