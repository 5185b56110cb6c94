"""Every use case, wired once for all interfaces."""

from collections.abc import Mapping

from jobrelay.finalizer.writer import FileWriter
from jobrelay.ledger.ledger import Ledger
from jobrelay.service.access import Authenticator
from jobrelay.service.actions import Actions
from jobrelay.service.assets import Assets
from jobrelay.service.comparisons import Comparisons
from jobrelay.service.erasure import Erasure
from jobrelay.service.groups import Groups
from jobrelay.service.jobs import Jobs
from jobrelay.service.live import LiveJobs
from jobrelay.service.providers import Providers
from jobrelay.service.reviews import Reviews
from jobrelay.service.spending import Spending
from jobrelay.service.submission import Submission
from jobrelay.service.tokens import Tokens
from jobrelay.service.uploads import Uploads
from jobrelay.service.waiter import Waiter
from jobrelay.settings import Settings
from jobrelay.workers.account import Account
from jobrelay.workers.live import LiveOutputs
from jobrelay.workers.notifier import CallbackSecrets


class Services:
    def __init__(self, settings: Settings, ledger: Ledger, writer: FileWriter, accounts: Mapping[str, Account]) -> None:
        self.settings = settings
        self.ledger = ledger
        self.store = writer.store
        self.adapters = {name: account.adapter for name, account in accounts.items()}
        self.authenticator = Authenticator(ledger.database)
        self.actions = Actions(ledger.database)
        self.waiter = Waiter(ledger)
        self.providers = Providers(ledger, accounts)
        self.submission = Submission(ledger, self.providers)
        self.assets = Assets(settings, ledger.database, writer.store)
        self.jobs = Jobs(ledger, self.waiter, self.assets, settings.api_url)
        self.tokens = Tokens(settings.secret_keys, self.authenticator, self.jobs)
        self.groups = Groups(ledger, self.jobs, self.waiter)
        self.spending = Spending(ledger)
        self.reviews = Reviews(ledger, self.providers)
        self.live = LiveJobs(LiveOutputs(ledger.database, accounts), self.jobs, self.assets, self.waiter)
        self.comparisons = Comparisons(ledger)
        self.uploads = Uploads(ledger, writer)
        self.erasure = Erasure(ledger)
        self.callback_secrets = CallbackSecrets(settings, ledger.database)
