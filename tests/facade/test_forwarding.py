import asyncio

import orjson
import pytest
import replicate
from replicate.webhook import WebhookSigningSecret

from tests.support.facade import Inbox
from tests.support.waiting import eventually

QUERY = "order=a%26b+c&order=2"


@pytest.mark.faults
async def test_the_old_handler_keeps_getting_its_webhooks(idle_relay):
    relay, sim = idle_relay, idle_relay.sim
    hook = {"webhook": f"{relay.url}/webhooks/replicate?{QUERY}", "webhook_events_filter": ["completed"]}

    def answers(prediction_id):
        return [answer for to, _, answer, *_ in sim.deliveries if to == prediction_id]

    async with Inbox() as old:
        account = {"adopt_into": "default", "forward_url": f"{old.url}/hooks"}
        relay.configure({f"providers.replicate.{name}": value for name, value in account.items()})
        await relay.spawn()

        body = b'{"id": "spaced",\n "status": "processing", "input": {"seed": 1.50, "text": "\\u00e9"}}'
        assert (await relay.post_webhook(body, f"/webhooks/replicate?{QUERY}")).status_code == 200
        assert (await relay.post_webhook(body + b" ", headers=sim.webhook_headers(body))).status_code == 401
        ours = await relay.run()
        assert [(path, sent) for path, _, sent in old.requests] == [("/hooks", body)] and old.queries == [QUERY]

        # Its failure makes the provider try again, and costs us nothing.
        old.status = 500
        retried = await relay.foreign_prediction(**hook)
        await eventually(lambda: answers(retried))
        old.status = 200
        await eventually(lambda: answers(retried)[-1] == 200)
        assert answers(retried)[0] == 502
        announced = [event["data"]["provider_job_id"] for event in await relay.completions(2)]
        assert announced.count(retried) == announced.count(ours.provider_job_id) == 1

        await asyncio.to_thread(relay.cluster.kafka.stop)
        unrecorded = await relay.foreign_prediction(**hook)
        await eventually(lambda: answers(unrecorded))
        assert answers(unrecorded)[0] == 503 and orjson.loads(old.requests[-1][2])["id"] == unrecorded
        await asyncio.to_thread(relay.cluster.kafka.start)

    secret = WebhookSigningSecret(key=sim.webhook_secret)
    for _, headers, sent in old.requests:
        replicate.webhooks.validate(headers=dict(headers), body=sent.decode(), secret=secret, tolerance=300)
    assert set(old.queries) == {QUERY}
