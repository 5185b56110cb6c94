"""The workers' loops, by role: those that each provider account needs, and those that all of them share."""

from collections.abc import Collection
from functools import partial

from jobrelay.api.facade.services import FacadeServices
from jobrelay.finalizer.finalizer import Finalizer
from jobrelay.finalizer.writer import FileWriter
from jobrelay.ledger import groups, parking, signals, usage
from jobrelay.ledger.ledger import Ledger
from jobrelay.ledger.survey import Outlooks, take_survey
from jobrelay.operations.reconcile import Reconciler, why_not_listed
from jobrelay.runtime.loops import Loop
from jobrelay.streams.adopter import adopt_parked
from jobrelay.streams.intake import Intake
from jobrelay.workers.account import Account
from jobrelay.workers.details import copy_with_details
from jobrelay.workers.fallback import fall_back_while_held
from jobrelay.workers.follower import Follower
from jobrelay.workers.forwarder import Forwarder
from jobrelay.workers.group_callbacks import GroupCallbacks
from jobrelay.workers.identifier import identify_parked
from jobrelay.workers.lease_loop import LeaseLoop
from jobrelay.workers.lookup import Lookup
from jobrelay.workers.notifier import CALLS_PER_HOST, Notifier
from jobrelay.workers.orders import OrderBuilder
from jobrelay.workers.poller import Poller
from jobrelay.workers.submitter import Submitter
from jobrelay.workers.sweeper import sweep
from jobrelay.workers.upkeep import keep_up


class AccountLoops:
    def __init__(self, services: FacadeServices, ledger: Ledger, writer: FileWriter, intake: Intake | None) -> None:
        self._services = services
        self._ledger = ledger
        self._writer = writer
        self._intake = intake
        self._notifier = Notifier(ledger.settings, ledger.database, services.predictions, services.live.outputs)

    def loops(self, roles: Collection[str], accounts: Collection[Account]) -> dict[str, Loop]:
        loops = {name: loop for account in accounts for name, loop in self._account_loops(roles, account).items()}
        if {"api", "submitter", "poller", "processor"}.intersection(roles):  # These set the time of a status read.
            name, rates = "The outlook for status reads", {it.name: it.reads.per_second for it in accounts}
            loops[name] = partial(keep_up, name, Outlooks(self._ledger, rates).renew, self._ledger.signals, None)
        return loops | self._shared_loops(roles)

    def _shared_loops(self, roles: Collection[str]) -> dict[str, Loop]:
        ledger, loops = self._ledger, dict[str, Loop]()
        for role, name, step, topic in (
            ("submitter", "The release of parked jobs", partial(parking.release_parked, ledger), signals.PARKED),
            ("publisher", "The ending of groups", partial(groups.end_finished, ledger), signals.GROUPS),
            ("publisher", "The summing of usage", partial(usage.fold, ledger.database), None),
            ("poller", "The survey of run times", partial(take_survey, ledger.database), None),
        ):
            if role in roles:
                loops[name] = partial(keep_up, name, step, ledger.signals, topic)
        if "notifier" in roles:
            loops["group callbacks"] = GroupCallbacks(ledger, self._notifier).run
        return loops

    async def close(self) -> None:
        await self._notifier.close()

    def _account_loops(self, roles: Collection[str], account: Account) -> dict[str, Loop]:
        ledger, intake, notifier = self._ledger, self._intake, self._notifier
        settings = ledger.settings
        lease_loop = partial(LeaseLoop, ledger, account.name, lease_seconds=settings.timing.lease_seconds)
        loops: dict[str, Loop] = {}
        if "submitter" in roles:
            orders = OrderBuilder(settings, account.adapter, ledger.database, self._writer.store)
            submitter, lookup = (
                Submitter(account, orders, ledger.database),
                Lookup(settings, account, orders, ledger.database),
            )
            loops["after"] = lease_loop(
                "after", Follower(ledger.database, self._services.jobs.load, self._services.waiter.wait).follow
            ).run
            loops["submit"] = lease_loop("submit", submitter.create, rate=account.creates).run
            loops["cancel"] = lease_loop("cancel", submitter.cancel, rate=account.reads).run
            loops["lookup"] = lease_loop("lookup", lookup.look_up).run
            loops["deadline"] = lease_loop("deadline", None).run
            if account.adapter.traits.webhooks == "per_account":
                loops["identify"] = partial(identify_parked, ledger, account)
            if any(target.fallback for route in settings.routes.values() for target in route.targets):
                loops["fallback"] = partial(fall_back_while_held, ledger, account.name)
        if intake and "poller" in roles:
            loops["poll"] = lease_loop("poll", Poller(account, intake.publish_poll).poll, rate=account.reads).run
            takes_all = account.adapter.account.adopt_listed == "all"
            if account.adapter.account.adopt_listed != "none" and not why_not_listed(account, takes_all=takes_all):
                loops["reconcile"] = Reconciler(ledger, account, intake, takes_all=takes_all).run
        if "finalizer" in roles:
            finalizer = Finalizer(ledger, account.adapter, self._writer, account.read_current)
            loops["copy"] = lease_loop("copy", partial(copy_with_details, account, finalizer.finalize)).run
        if "notifier" in roles:
            loops["notify"] = lease_loop("notify", notifier.notify, lane_concurrency=CALLS_PER_HOST).run
            loops["progress"] = lease_loop("progress", notifier.tell_progress, lane_concurrency=CALLS_PER_HOST).run
            if url := account.adapter.account.forward_url:
                loops["forward"] = Forwarder(ledger, self._writer.store, account.adapter, url).run
        if "sweeper" in roles:
            loops["sweep"] = lease_loop("sweep", partial(sweep, self._writer.store), concurrency=32).run
        if "processor" in roles:
            loops["adopt"] = partial(adopt_parked, ledger, account.name, account.adapter.account.adopt_into)
        return {f"{name} ({account.name})": loop for name, loop in loops.items()}
