"""Says which of a caller's requests go to the action log, and shows that log to operators."""

from jobrelay.ledger import actions
from jobrelay.ledger.database import Database
from jobrelay.schemas.actions import Action, ActionFilter, ActionName, LoggedAction, Via, as_words
from jobrelay.schemas.views import ApiKey, Page
from jobrelay.service.access import ConsoleCaller, require_operator
from jobrelay.service.paging import page_of


def by_caller(
    caller: ApiKey, action: ActionName, tenant: str | None = None, subject: str | None = None, /, **details: object
) -> Action:
    """`subject` and `details` take ids, numbers and our own words. A name that an application chose needs `digest`."""
    via: Via = "console" if isinstance(caller, ConsoleCaller) else "api"
    return Action(action, via, caller.name, caller.key_id, tenant, subject, as_words(details))


def unless_routine(
    caller: ApiKey, action: ActionName, tenant: str, subject: str, /, **details: object
) -> Action | None:
    """An application may cancel or erase every job that it makes, and the log must not grow with its jobs.

    So what is done to one job, file or group is logged only for an operator's key, or in the console.
    """
    is_logged = caller.operator or isinstance(caller, ConsoleCaller)
    return by_caller(caller, action, tenant, subject, **details) if is_logged else None


class Actions:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def list_actions(
        self, caller: ApiKey, wanted: ActionFilter, cursor: int | None, limit: int
    ) -> Page[LoggedAction]:
        require_operator(caller, "read the action log")
        found = await actions.newest(self._database, wanted, cursor, limit + 1)
        return page_of(found, limit, lambda it: it.id)
