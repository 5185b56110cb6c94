"""Every use case, wired once for all interfaces."""

from collections.abc import Mapping

from jobrelay.ledger.ledger import Ledger
from jobrelay.schemas.settings import Settings
from jobrelay.service.access import Authenticator
from jobrelay.service.assets import Assets
from jobrelay.service.jobs import Jobs
from jobrelay.service.providers import Providers
from jobrelay.service.reviews import Reviews
from jobrelay.service.submission import Submission
from jobrelay.service.waiter import Waiter
from jobrelay.storage.base import Store
from jobrelay.workers.account import Account


class Services:
    def __init__(self, settings: Settings, ledger: Ledger, store: Store, accounts: Mapping[str, Account]) -> None:
        self.settings = settings
        self.authenticator = Authenticator(ledger.database)
        self.waiter = Waiter(ledger)
        self.providers = Providers(ledger, accounts)
        self.submission = Submission(ledger, self.providers)
        self.jobs = Jobs(ledger, self.waiter, settings.api_url)
        self.reviews = Reviews(ledger, self.providers)
        self.assets = Assets(ledger.database, store)
