"""The roles that a process can run."""

from jobrelay.schemas.errors import JobrelayError

ROLES = ("api", "receiver", "submitter", "poller", "processor", "finalizer", "publisher", "notifier", "sweeper")


def parse_roles(text: str | None) -> tuple[str, ...]:
    roles = ROLES if text is None else tuple(text.replace(",", " ").split())
    if unknown := [role for role in roles or ("",) if role not in ROLES]:
        raise JobrelayError(f"There is no role {unknown[0]!r}. The roles are: {', '.join(ROLES)}.")
    return roles
