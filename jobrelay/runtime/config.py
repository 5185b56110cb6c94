"""Reads settings: `jobrelay.toml`, overridden by `JOBRELAY_SECTION__NAME` variables."""

import difflib
import os
import re
import tomllib
import unicodedata
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from types import NoneType
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from jobrelay.schemas.errors import SettingsError
from jobrelay.schemas.settings import Settings
from jobrelay.schemas.settings.root import ACCOUNT_SHAPES, account_shape

DEFAULT_PATH = Path("jobrelay.toml")
PREFIX = "JOBRELAY_"
CLIENT_VARIABLES = ("JOBRELAY_URL", "JOBRELAY_API_KEY", "JOBRELAY_CONFIG")

Table = dict[str, Any]
Model = TypeVar("Model", bound=BaseModel)


def load_settings(path: Path | None = None, environ: Mapping[str, str] = os.environ) -> Settings:
    return check(Settings, read_tables(find_file(path, environ), environ))


def find_file(path: Path | None, environ: Mapping[str, str] = os.environ) -> Path | None:
    if path is None and environ.get("JOBRELAY_CONFIG"):
        path = Path(environ["JOBRELAY_CONFIG"])
    return path or (DEFAULT_PATH if DEFAULT_PATH.exists() else None)


def read_tables(path: Path | None, environ: Mapping[str, str] = os.environ) -> Table:
    """The file and the environment merged, not yet checked."""
    tables = _read_file(path) if path else {}
    for variable, value in sorted(environ.items()):
        if value and _is_setting(variable):
            _override(tables, variable, value)
    if token := environ.get("REPLICATE_API_TOKEN"):
        providers = tables.setdefault("providers", {})
        if providers == {}:
            providers["replicate"] = {}
        if isinstance(providers, dict) and isinstance(account := providers.get("replicate"), dict):
            account.setdefault("kind", "replicate")
            account.setdefault("api_key", token)
    if isinstance(accounts := tables.get("providers"), dict):
        for name, account in accounts.items():
            if isinstance(account, dict):
                accounts[name] = _completed(name, account, path.parent if path else Path())
    return tables


def plugin_kinds() -> dict[str, str]:
    """Where each installed third-party adapter is."""
    from importlib.metadata import entry_points

    return {point.name: point.value for point in entry_points(group="jobrelay.adapters")}


def _completed(name: str, account: Table, folder: Path) -> Table:
    presets = {it.name.removesuffix(".toml"): it for it in files("jobrelay").joinpath("presets").iterdir()}
    kind = str(account.get("kind", "http")).strip()
    if kind not in ACCOUNT_SHAPES and kind not in plugin_kinds():
        hint = f' For {kind}, set kind = "http" and preset = "{kind}".' if kind in presets else ""
        raise SettingsError(
            f"providers.{name}.kind must be one of: {', '.join([*ACCOUNT_SHAPES, *plugin_kinds()])}.{hint}"
        )
    if isinstance(account.get("openapi"), str):
        account["openapi"] = folder / account["openapi"]
    if "preset" not in account:
        return account
    if str(account["preset"]) not in presets:
        raise SettingsError(f"providers.{name}.preset must be one of: {', '.join(sorted(presets))}.")
    return dict(_merged(tomllib.loads(presets[account["preset"]].read_text()), account))


def _merged(under: Any, over: Any) -> Any:
    if isinstance(under, dict) and isinstance(over, dict):
        return under | {name: _merged(under.get(name), value) for name, value in over.items()}
    return over


def _read_file(path: Path) -> Table:
    try:
        text = path.read_text(encoding="utf-8-sig")
        return tomllib.loads(text)
    except OSError as error:
        raise SettingsError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SettingsError(f"{path} is not UTF-8. Save it as UTF-8, as TOML requires.") from None
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(f"{path} is not valid TOML: {error}.{_odd_character(text, str(error))}") from None


def _odd_character(text: str, complaint: str) -> str:
    """Names a curly quote or a no-break space, which the eye misses. The line itself may hold a secret."""
    place = re.search(r"line (\d+), column (\d+)", complaint)
    found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1] if place else ""
    return "" if found.isascii() else f" There is a {unicodedata.name(found, 'special character').lower()} there."


def _is_setting(variable: str) -> bool:
    if not variable.startswith(PREFIX) or variable in CLIENT_VARIABLES:
        return False
    name = variable.removeprefix(PREFIX).lower()
    if "__" in name or name in Settings.model_fields:
        return True
    # Kubernetes sets JOBRELAY_PORT and the like for a service of this name, so only a near miss is an error.
    known = [*Settings.model_fields, *(f"{section}__{field}" for section, field in _nested_names())]
    if near := difflib.get_close_matches(name, known, n=1, cutoff=0.9):
        raise SettingsError(f"{variable} is not a setting. Did you mean {PREFIX}{near[0].upper()}?")
    return False


def _nested_names() -> list[tuple[str, str]]:
    return [(section, field) for section in Settings.model_fields for field in _fields_at((section,), {})]


def _override(tables: Table, variable: str, value: str) -> None:
    *sections, name = variable.removeprefix(PREFIX).lower().split("__")
    table = tables
    for section in sections:
        # A variable's name can hold neither a hyphen nor small letters, and an account's name can hold both.
        spelled = next((key for key in table if key.lower().replace("-", "_") == section), section)
        table = table.setdefault(spelled, {})
        if not isinstance(table, dict):
            raise SettingsError(f"{variable} is not a setting: {spelled} is a value, not a section.")
    table[name] = value


def check(model: type[Model], tables: Table, section: tuple[str, ...] = ()) -> Model:
    try:
        return model.model_validate(tables)
    except ValidationError as error:
        # Without the values, which may be secrets.
        problems = [_explain(section, problem, tables) for problem in error.errors(include_input=False)]
        raise SettingsError("The settings are wrong:\n" + "\n".join(f"  {line}" for line in problems)) from None


def _explain(section: tuple[str, ...], problem: ErrorDetails, tables: Table) -> str:
    place = section + tuple(str(part) for part in problem["loc"] if part != "[key]")
    name = ".".join(place)
    if problem["type"] == "extra_forbidden":
        return f"{name}: no such setting.{_suggest(place, tables)}"
    if problem["type"] == "missing":
        place += tuple(_fields_at(place, tables)[:1])
        if "routes" in place[:1]:
            return f"{name}: missing."
        return f"{'.'.join(place)}: missing. Set it in the settings file, or as {PREFIX}{'__'.join(place).upper()}."
    if problem["type"] == "too_short":
        return f"{name}: must have at least {problem['ctx']['min_length']} characters."
    return f"{name}: {problem['msg'].removeprefix('Value error, ')}."


def _suggest(place: tuple[str, ...], tables: Table) -> str:
    """In TOML, a setting written below a [section] header silently joins that section."""
    *section, name = place
    if section and name in Settings.model_fields:
        return " It belongs at the top of the file, above the first [section]."
    if len(section) > 2 and name in _fields_at(place[:2], tables):
        return f" It belongs directly under [{'.'.join(place[:2])}], above that section's own sections."
    near = difflib.get_close_matches(name.lower(), _fields_at(tuple(section), tables), n=1)
    return f" Did you mean {near[0]}?" if near else ""


def _fields_at(place: tuple[str, ...], tables: Table) -> list[str]:
    shape: Any = Settings
    for depth, part in enumerate(place):
        if depth == 1 and place[0] == "providers":
            shape = account_shape(tables.get("providers", {}).get(part))
        elif field := getattr(shape, "model_fields", {}).get(part):
            shape = field.annotation
            shape = get_args(shape)[0] if NoneType in get_args(shape) else shape
        else:
            shape = next((it for it in get_args(shape) if hasattr(it, "model_fields")), None)
    return list(getattr(shape, "model_fields", ()))
