"""Checks an HTTP provider's settings at startup, for mistakes that their types cannot catch."""

from collections.abc import Callable

from jobrelay.adapters.http_provider.templates import placeholders
from jobrelay.schemas.errors import SettingsError
from jobrelay.settings.http_provider import Action, Call, HttpProviderSettings

_ALWAYS = ("model", "reference", "input")
_ALLOWED = {
    "create": (*_ALWAYS, "webhook_url"),
    "status": (*_ALWAYS, "id"),
    "result": (*_ALWAYS, "id", "reply"),
    "download": (*_ALWAYS, "id", "reply"),
    "confirm": (*_ALWAYS, "id"),
    "cancel": (*_ALWAYS, "id"),
    "find": ("model", "input", "after", "before", "cursor"),
}


def check_account(name: str, section: HttpProviderSettings, has_call: Callable[[str], bool] | None) -> None:
    """`has_call` tells whether the OpenAPI document defines a call."""
    place = f"providers.{name}"
    actions: dict[str, Action] = {f"{place}.actions.{key}": it for key, it in section.actions.items()}
    actions |= {place: section} if section.create else {}
    has_key = section.api_key or section.jwt or section.oauth
    if not has_key and (section.preset or "auth" in section.model_fields_set):
        raise SettingsError(f"{place}.api_key is missing.")
    if section.adopt_into and section.webhook and (section.webhook.scheme == "ed25519" or not section.create):
        raise SettingsError(
            f"{place}.adopt_into needs webhooks signed with the account's own secret, "
            "and a status call for the account itself."
        )
    is_unsigned = section.webhook and section.webhook.scheme == "token"
    if section.is_webhook_only and is_unsigned and "webhook_url" not in placeholders(section.create):
        raise SettingsError(f"{place} has no status call and signs no webhooks, so create must send {{webhook_url}}.")
    for place, action in actions.items():
        _check_placeholders(place, action)
        if "webhook_url" in placeholders(action.create) and section.webhook is None:
            raise SettingsError(f"{place}.create sends {{webhook_url}}, so the account needs a webhook section.")
        for purpose, call in _calls_of(action).items():
            if has_call and not has_call(call.call):
                raise SettingsError(f"{place}.{purpose}: the OpenAPI document has no {call.call.partition('?')[0]}.")


def _calls_of(action: Action) -> dict[str, Call]:
    return {name: call for name in _ALLOWED if (call := getattr(action, name))}


def _check_placeholders(place: str, action: Action) -> None:
    for name, call in _calls_of(action).items():
        used = placeholders(call)
        for placeholder in sorted(used):
            root = placeholder.partition(".")[0]
            if (root if root in ("input", "reply") else placeholder) not in _ALLOWED[name]:
                known = ", ".join(f"{{{it}}}" for it in _ALLOWED[name])
                raise SettingsError(f"{place}.{name} holds {{{placeholder}}}. It may hold {known} and {{input.NAME}}.")
        is_about_a_job = any(it.partition(".")[0] in ("id", "reference", "reply") for it in used)
        if name in ("status", "result", "download", "cancel") and not is_about_a_job:
            raise SettingsError(f"{place}.{name} must hold {{id}}, to say which job it is about.")
    if action.find and action.find.next and "cursor" not in placeholders(action.find):
        raise SettingsError(f"{place}.find has next, so its call must hold {{cursor}}.")
    if action.find and action.find.reference and "reference" not in placeholders(action.create):
        raise SettingsError(f"{place}.find has reference, so create must send {{reference}}.")
