"""Turns a snapshot into Prometheus gauges. They cover the whole installation, so all processes report the same."""

from collections.abc import Iterator

from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector

from jobrelay.schemas.stats import Backlogs, ProviderStats, Snapshot

MEANINGS = {
    "server_up": "Whether the server gave its figures. Those of one that did not are left out.",
    "store_up": "Whether the store answers.",
    "open_jobs": "Jobs that have not ended.",
    "oldest_open_job_age_seconds": "Age of the oldest job that has not ended.",
    "nearest_file_expiry_seconds": "Time until the provider may remove a file that is not yet copied.",
    "task_lag_seconds": "How long the most overdue task has waited for a worker.",
    "last_webhook_timestamp_seconds": "When a webhook last moved one of the account's newest jobs.",
    "account_stopped": "Whether an operator has paused the account's creates, or the provider refuses them.",
    "budget_amount": "The budget of a tenant or an account, in the installation's currency.",
    "budget_used": "How much of it is spent or reserved in this period.",
    "open_reviews": "Reviews that wait for a decision.",
    "oldest_review_age_seconds": "Age of the oldest open review.",
    "outbox_age_seconds": "Age of the oldest event not known to be in Kafka.",
    "waiting_completions": "Completions that wait for their topic, up to 10,000. With no topic, it is 0.",
    "waiting_completions_age_seconds": "How long the oldest of them has waited.",
    "hanging_transaction_age_seconds": "Age of a transaction that blocks subscribers. With no topic, it is 0.",
    "dead_letters": "Provider events that could not be applied, up to 10,000.",
    "unmatched_events": "Verified provider events that belong to no job, up to 10,000.",
    "lost_jobs": "Provider jobs that we paid for, and whose job a failover lost, up to 10,000.",
    "forward_age_seconds": "Age of the oldest webhook that forward_url has not taken.",
    "halted": "Whether creates, sending and publishing have stopped because the ledger is not known to fit Kafka.",
    "consumer_lag_records": "Provider events that the processor has not committed.",
    "consumer_lag_seconds": "Age of the oldest provider event that the processor has not committed.",
}

Sample = tuple[str, dict[str, str], float]


class Gauges(Collector):
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> list[Metric]:
        families = {name: Metric(f"jobrelay_{name}", meaning, "gauge") for name, meaning in MEANINGS.items()}
        for name, labels, value in _samples(self._snapshot):
            families[name].add_sample(families[name].name, labels, value)
        return list(families.values())


def _samples(snapshot: Snapshot) -> Iterator[Sample]:
    for server in ("database", "kafka"):
        yield "server_up", {"server": server}, server not in snapshot.unavailable
    if snapshot.store_is_up is not None:
        yield "store_up", {}, snapshot.store_is_up
    if lag := snapshot.consumer_lag:
        yield "consumer_lag_records", {}, lag.records
        yield "consumer_lag_seconds", {}, lag.seconds
    if snapshot.hanging == []:
        yield "hanging_transaction_age_seconds", {}, 0
    for it in snapshot.hanging or ():
        place = {"topic": it.topic, "partition": str(it.partition), "offset": str(it.offset)}
        yield "hanging_transaction_age_seconds", place, it.seconds
    for budget in snapshot.budgets:
        yield "budget_amount", {"scope": budget.scope, "name": budget.name}, budget.amount
        yield "budget_used", {"scope": budget.scope, "name": budget.name}, budget.used
    if ledger := snapshot.ledger:
        yield "open_reviews", {}, ledger.open_reviews
        yield "oldest_review_age_seconds", {}, ledger.oldest_review_seconds
        for account in ledger.providers:
            yield from _of_account(account)
        if ledger.backlogs:
            yield from _of_backlogs(ledger.backlogs)


def _of_account(account: ProviderStats) -> Iterator[Sample]:
    named = {"provider": account.provider}
    for state, count in account.open_jobs.items():
        yield "open_jobs", named | {"state": state}, count
    for kind, seconds in account.task_lag_seconds.items():
        yield "task_lag_seconds", named | {"kind": kind}, seconds
    for status in ("paused", "held"):
        yield "account_stopped", named | {"status": status}, account.status == status
    yield "oldest_open_job_age_seconds", named, account.oldest_open.seconds if account.oldest_open else 0
    if account.nearest_expiry:
        yield "nearest_file_expiry_seconds", named, account.nearest_expiry.seconds
    if account.last_webhook_at:
        yield "last_webhook_timestamp_seconds", named, account.last_webhook_at.timestamp()


def _of_backlogs(backlogs: Backlogs) -> Iterator[Sample]:
    yield "outbox_age_seconds", {}, backlogs.outbox_age_seconds
    waiting = [({"topic": it.topic}, it.count, it.seconds) for it in backlogs.waiting]
    for named, count, seconds in waiting or [({}, 0, 0)]:
        yield "waiting_completions", named, count
        yield "waiting_completions_age_seconds", named, seconds
    yield "dead_letters", {}, backlogs.dead_letters
    yield "unmatched_events", {}, backlogs.unmatched_events
    yield "lost_jobs", {}, backlogs.lost_jobs
    yield "forward_age_seconds", {}, backlogs.forward_age_seconds
    yield "halted", {}, backlogs.halted is not None
