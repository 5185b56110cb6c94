"""Settings for one account and no servers, and that account's table without its secrets."""

import secrets
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import msgspec
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from pydantic import SecretStr

from jobrelay.adapters.outputs import replace_at, values_in
from jobrelay.recording.masking import MASK, Masker, is_secret_name
from jobrelay.schemas.errors import SettingsError
from jobrelay.settings import Settings
from jobrelay.settings.loading import check, read_tables
from jobrelay.settings.mistakes import Table

# These tables are about servers, or about more than one account.
_UNUSED = ("database", "kafka", "storage", "secret_key", "secret_key_fallbacks", "routes", "tenants", "providers")
_WEBHOOK_SECRET = "whsec_c3RhbmQtaW4="


def tables_for(name: str, config: Path | None, environ: Mapping[str, str]) -> Table:
    tables = read_tables(config, environ)
    accounts = tables.get("providers")
    if not isinstance(accounts, dict) or name not in accounts:
        known = ", ".join(accounts) if isinstance(accounts, dict) and accounts else "none"
        raise SettingsError(f"The settings have no [providers.{name}]. They have: {known}.")
    return {key: table for key, table in tables.items() if key not in _UNUSED} | {"providers": {name: accounts[name]}}


def without_servers(tables: Table) -> Settings:
    stand_ins = {
        "secret_key": secrets.token_hex(16),
        "database": {"url": "postgresql://unused"},
        "kafka": {"bootstrap_servers": "unused"},
        "storage": {"url": "file:///unused"},
    }
    return check(Settings, tables | stand_ins)


def without_secrets(name: str, tables: Table, settings: Settings, masker: Masker) -> Table:
    table: Table = msgspec.to_builtins(tables["providers"][name], enc_hook=str)
    table.pop("google_key_file", None)  # Its content is in `jwt` and `oauth` by now.
    if table.get("webhook_secret"):
        table["webhook_secret"] = MASK  # It may be one secret or a list of them.
    for path, value in values_in(settings.providers[name].model_dump(exclude={"webhook_secret"})):
        is_named = len(path) > 1 and path[0] in ("headers", "options") and is_secret_name(str(path[-1]))
        if is_named and isinstance(value, str):
            masker.learn(value)
        if isinstance(value, SecretStr) or (is_named and isinstance(value, str)):
            replace_at(table, path, MASK)
    return dict(masker.masked(table))


def with_stand_ins(account: Table) -> Table:
    """Replace each mask that an adapter would refuse with a secret of the right form."""
    account = deepcopy(account)
    if "webhook_secret" in account:
        account["webhook_secret"] = _WEBHOOK_SECRET
    if signer := account.get("jwt"):
        signer["key"] = _signing_key(signer.get("algorithm", "HS256"))
    return account


def _signing_key(algorithm: str) -> str:
    key: Any
    if algorithm.startswith("HS"):
        return secrets.token_hex(64)
    if algorithm.startswith("ES"):
        key = ec.generate_private_key(ec.SECP256R1())
    elif algorithm == "EdDSA":
        key = ed25519.Ed25519PrivateKey.generate()
    else:
        key = rsa.generate_private_key(65537, 2048)
    encoding, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return str(key.private_bytes(encoding, form, serialization.NoEncryption()), "ascii")
