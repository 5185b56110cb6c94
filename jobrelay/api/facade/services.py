"""The use cases of every interface, with the facade's own beside them."""

from collections.abc import Mapping

from jobrelay.api.facade.descriptions import Descriptions
from jobrelay.api.facade.lookups import Facade
from jobrelay.api.facade.views import Predictions
from jobrelay.finalizer.writer import FileWriter
from jobrelay.ledger.ledger import Ledger
from jobrelay.service.services import Services
from jobrelay.settings import Settings
from jobrelay.workers.account import Account


class FacadeServices(Services):
    def __init__(self, settings: Settings, ledger: Ledger, writer: FileWriter, accounts: Mapping[str, Account]) -> None:
        super().__init__(settings, ledger, writer, accounts)
        self.predictions = Predictions(settings, ledger.database, writer.store)
        self.facade = Facade(ledger, self.submission, self.jobs, self.live.outputs, self.predictions)
        self.descriptions = Descriptions(self.facade)
