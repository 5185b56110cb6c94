"""Which part of a change to the settings a running process can take."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from jobrelay.settings.root import Settings

# All else, and so any new section, waits for a restart.
RELOADED = (
    "providers",
    "routes",
    "tenants",
    "facade",
    "callbacks",
    "log_level",
    "secret_key",
    "secret_key_fallbacks",
    "receiver_key",
)


def without_restart(running: Settings, wanted: Settings) -> Settings:
    """Return `wanted`, with what needs a restart left as it is in `running`."""
    taken: dict[str, Any] = {name: getattr(wanted, name) for name in RELOADED}
    # An account's open jobs need its adapter.
    taken["providers"] = wanted.providers | {
        name: account
        for name, account in running.providers.items()
        if _protocol(account) != _protocol(wanted.providers.get(name))
    }
    # The publisher learns its topics at start. It would put a new topic's completions into the shared one.
    for section in ("tenants", "routes"):
        before, after = getattr(running, section), getattr(wanted, section)
        chosen = {
            name: (after if _topic(before.get(name)) == _topic(after.get(name)) else before).get(name)
            for name in after | before
        }
        taken[section] = {name: it for name, it in chosen.items() if it is not None}
    return running.model_copy(update=taken)


def _protocol(account: object) -> tuple[object, object]:
    return getattr(account, "kind", None), getattr(account, "preset", None)


def _topic(owner: object) -> object:
    return getattr(owner, "completions_topic", None)


def differences(one: object, other: object, place: tuple[str, ...] = ()) -> Iterator[str]:
    """Name each setting that differs. No value is given, as it may be a secret."""
    if one == other:
        return
    if isinstance(one, BaseModel) and type(one) is type(other):
        one, other = vars(one), vars(other)
    if isinstance(one, dict) and isinstance(other, dict):
        for name in one | other:
            yield from differences(one.get(name), other.get(name), (*place, name))
    else:
        yield ".".join(place)
