"""Moves a ledger's time on. Every period in it is measured on the database's clock, so one offset moves them all."""

from datetime import timedelta

from jobrelay.ledger.signals import GARBAGE, task_topic
from tests.support.waiting import eventually

_FUNCTIONS = "".join(
    f"CREATE FUNCTION public.{name}() RETURNS timestamptz LANGUAGE sql {kind} "
    f"RETURN pg_catalog.{name}() + (SELECT ahead FROM clock.time);"
    for name, kind in (("now", "STABLE"), ("clock_timestamp", "VOLATILE"))
)


class LedgerClock:
    def __init__(self, relay):
        self._relay = relay

    @classmethod
    async def install(cls, relay):
        """Call before any process starts."""
        await relay.sql(f"""
            CREATE SCHEMA clock;
            CREATE TABLE clock.time AS SELECT interval '0' AS ahead;
            {_FUNCTIONS}
            ALTER TABLE outbox ALTER created_at SET DEFAULT public.now();
            ALTER DATABASE {relay.name} SET search_path = public, pg_catalog
        """)
        return cls(relay)

    async def advance(self, days):
        """Leases run out too. The sweeper is woken, since it cannot know that its tasks have come due."""
        await self._relay.sql("UPDATE clock.time SET ahead = ahead + %s", timedelta(days))
        for node in self._relay.nodes:
            for topic in (GARBAGE, task_topic("sweep", "replicate")):
                node.process.ledger.signals.emit(topic)

    async def advance_until(self, condition):
        """A day at a time, while no task is under way or due."""

        async def holds():
            if not await self._relay.sql("SELECT 1 FROM tasks WHERE lease_id IS NOT NULL OR due_at <= now() LIMIT 1"):
                await self.advance(days=1)
            return await condition()

        await eventually(holds, 60)
