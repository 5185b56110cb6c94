"""Reads settings from `jobrelay.toml`, overridden by `JOBRELAY_SECTION__NAME` variables.

The merge is our own because pydantic-settings, which would be a new dependency, cannot match a variable to a name such
as `my-account` or override one item of a list in the file.
"""

import difflib
import os
import re
import secrets
import tomllib
from collections.abc import Iterator, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from jobrelay.schemas.errors import SettingsError
from jobrelay.settings import Settings
from jobrelay.settings.mistakes import BACKSLASH, Table, explain, fields_at, toml_hint, unexpanded
from jobrelay.settings.root import ACCOUNT_SHAPES
from jobrelay.settings.tokens import google_key_settings

DEFAULT_PATH = Path("jobrelay.toml")
PREFIX = "JOBRELAY_"
CLIENT_VARIABLES = ("JOBRELAY_URL", "JOBRELAY_API_KEY", "JOBRELAY_CONFIG")
# A setting's name with this ending names a file that holds its value, as Docker and Kubernetes mount secrets.
FROM_FILE = "_file"
_UNUSED_SECRET_KEY = secrets.token_hex()

Model = TypeVar("Model", bound=BaseModel)


def load_settings(
    path: Path | None = None,
    environ: Mapping[str, str] = os.environ,
    *,
    only_receives: bool = False,
    sources: set[Path] | None = None,
) -> Settings:
    """Each file that the settings draw on is added to `sources`, even if it cannot be read."""
    tables = read_tables(find_file(path, environ), environ, sources)
    if only_receives:
        _fill_in_unused_secrets(tables)
    elif "receiver_key" in tables:
        raise SettingsError("receiver_key is only for `jobrelay serve --roles receiver`. All else needs secret_key.")
    return check(Settings, tables)


def _fill_in_unused_secrets(tables: Table) -> None:
    """A process that only receives webhooks opens no database, calls no provider, and signs no link or callback."""
    if "receiver_key" in tables:
        tables.setdefault("secret_key", _UNUSED_SECRET_KEY)
    if isinstance(database := tables.setdefault("database", {}), dict):
        database.setdefault("url", "postgresql://")
    accounts = tables.get("providers")
    for name, account in accounts.items() if isinstance(accounts, dict) else ():
        if isinstance(account, dict) and "api_key" not in account:
            if account.get("kind") == "replicate" and not account.get("webhook_secret"):
                raise SettingsError(
                    f"providers.{name}.webhook_secret is missing. Without api_key, it cannot be fetched."
                )
            account["api_key"] = "none"


def find_file(path: Path | None, environ: Mapping[str, str] = os.environ) -> Path | None:
    if path is None and environ.get("JOBRELAY_CONFIG"):
        path = Path(environ["JOBRELAY_CONFIG"])
    return path or (DEFAULT_PATH if DEFAULT_PATH.exists() else None)


def read_tables(path: Path | None, environ: Mapping[str, str] = os.environ, sources: set[Path] | None = None) -> Table:
    """Merge the file, the environment, the presets and the files that they name. The result is not yet validated."""
    folder, sources = path.parent if path else Path(), set() if sources is None else sources
    sources.update([path] if path else ())
    tables = _read_file(path) if path else {}
    for variable, value in sorted(environ.items()):
        if value and _is_setting(variable):
            _override(tables, variable, value)
    if problem := next(unexpanded(tables), None):
        raise SettingsError(problem)
    if token := environ.get("REPLICATE_API_TOKEN"):
        providers = tables.setdefault("providers", {})
        if providers == {}:
            providers["replicate"] = {}
        if isinstance(providers, dict) and isinstance(account := providers.get("replicate"), dict):
            account.setdefault("kind", "replicate")
            if f"api_key{FROM_FILE}" not in account:
                account.setdefault("api_key", token)
    if isinstance(accounts := tables.get("providers"), dict):
        for name, account in accounts.items():
            if isinstance(account, dict):
                accounts[name] = _with_defaults(name, account, folder, sources)
    for table, place in list(_places_from_files(tables, tables, ())):
        name, file_setting = place[-1], ".".join(place) + FROM_FILE
        if name in table:
            raise SettingsError(f"Set either {'.'.join(place)} or {file_setting}, not both.")
        sources.add(source := _path(file_setting, table.pop(name + FROM_FILE), folder))
        table[name] = _read_text(source, f"the {file_setting}").strip()
        if not table[name] and name != "secret_key_fallbacks":
            raise SettingsError(f"The {file_setting} {source} is empty.")
    return tables


def _places_from_files(
    tables: Table, table: Table, section: tuple[str, ...]
) -> Iterator[tuple[Table, tuple[str, ...]]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _places_from_files(tables, value, (*section, name))
        elif name.endswith(FROM_FILE):
            known, stem = fields_at(section, tables), name.removesuffix(FROM_FILE)
            if stem in known and name not in known:
                yield table, (*section, stem)


def _path(setting: str, given: object, folder: Path) -> Path:
    if not isinstance(given, str):
        raise SettingsError(f"{setting} must be a path.")
    if re.search(r"[\x00-\x1f]", given):
        raise SettingsError(f"{setting} holds a control character.{BACKSLASH}")
    return folder / os.path.expanduser(given)


def plugin_kinds() -> dict[str, str]:
    """Map the kind of each installed third-party adapter to its import path."""
    from importlib.metadata import entry_points

    return {point.name: point.value for point in entry_points(group="jobrelay.adapters")}


def _with_defaults(name: str, account: Table, folder: Path, sources: set[Path]) -> Table:
    """Infer an account's kind from its name if it has none, and fill in the values of its preset."""
    presets = {it.name.removesuffix(".toml"): it for it in files("jobrelay").joinpath("adapters", "presets").iterdir()}
    if not {"kind", "preset"} & set(account) and name in (*ACCOUNT_SHAPES, *presets):
        account["preset" if name in presets else "kind"] = name
    kind = str(account.get("kind", "http")).strip()
    if kind not in ACCOUNT_SHAPES and kind not in plugin_kinds():
        hint = f' For {kind}, set kind = "http" and preset = "{kind}".' if kind in presets else ""
        raise SettingsError(
            f"providers.{name}.kind must be one of: {', '.join([*ACCOUNT_SHAPES, *plugin_kinds()])}.{hint}"
        )
    for field in ("openapi", "google_key_file"):
        if isinstance(account.get(field), str):
            account[field] = _path(f"providers.{name}.{field}", account[field], folder)
            sources.add(account[field])
    if isinstance(key_file := account.get("google_key_file"), Path):
        account = _merged(google_key_settings(f"providers.{name}.google_key_file", key_file), account)
    if "preset" not in account:
        return account
    if str(account["preset"]) not in presets:
        raise SettingsError(f"providers.{name}.preset must be one of: {', '.join(sorted(presets))}.")
    preset = tomllib.loads(presets[account["preset"]].read_text())
    if isinstance(account.get("rules"), list):
        account["rules"] = [*account["rules"], *preset.get("rules", ())]
    return dict(_merged(preset, account))


def _merged(under: Any, over: Any) -> Any:
    if isinstance(under, dict) and isinstance(over, dict):
        return under | {name: _merged(under.get(name), value) for name, value in over.items()}
    return over


def _read_text(path: Path, role: str) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SettingsError(f"Cannot read {role} {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SettingsError(f"{path} is not UTF-8. Save it as UTF-8.") from None


def _read_file(path: Path) -> Table:
    text = _read_text(path, "the settings file")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(f"{path} is not valid TOML: {error}.{toml_hint(text, str(error))}") from None


def _is_setting(variable: str) -> bool:
    if not variable.startswith(PREFIX) or variable in CLIENT_VARIABLES:
        return False
    name = variable.removeprefix(PREFIX).lower()
    if "__" in name or name.removesuffix(FROM_FILE) in Settings.model_fields:
        return True
    # Kubernetes sets JOBRELAY_PORT and the like for a service of this name, so only a near miss is an error.
    known = [*Settings.model_fields, *(f"{section}__{field}" for section, field in _nested_names())]
    if near := difflib.get_close_matches(name, known, n=1, cutoff=0.9):
        raise SettingsError(f"{variable} is not a setting. Did you mean {PREFIX}{near[0].upper()}?")
    return False


def _nested_names() -> list[tuple[str, str]]:
    return [(section, field) for section in Settings.model_fields for field in fields_at((section,), {})]


def _override(tables: Table, variable: str, value: str) -> None:
    *sections, name = variable.removeprefix(PREFIX).lower().split("__")
    table: Any = tables
    for section in sections:
        if isinstance(table, list):
            if not (section.isdecimal() and int(section) < len(table)):
                raise SettingsError(f"{variable} is not a setting: that list has {len(table)}, numbered from 0.")
            table = table[int(section)]
        elif isinstance(table, dict):
            table = table.setdefault(_as_spelled(table, section), {})
    if not isinstance(table, dict):
        raise SettingsError(f"{variable} is not a setting: it names a part of a value. Set the whole value.")
    table[_as_spelled(table, name)] = value


def _as_spelled(table: Table, name: str) -> str:
    """A variable's name cannot hold `-` or `.`, so match it to the name as the file spells it."""
    return next((key for key in table if re.sub(r"\W", "_", key.lower()) == name), name)


def check(model: type[Model], tables: Table, section: tuple[str, ...] = ()) -> Model:
    try:
        return model.model_validate(tables)
    except ValidationError as error:
        # The values are left out, because they may be secrets.
        problems = [explain(section, problem, tables) for problem in error.errors(include_input=False)]
        raise SettingsError("The settings are wrong:\n" + "\n".join(f"  {line}" for line in problems)) from None
