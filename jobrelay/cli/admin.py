"""`jobrelay migrate` and `jobrelay keys`, which reach the servers directly."""

from typing import Annotated

import typer

from jobrelay.cli.options import Config, Json, parse_time
from jobrelay.schemas.states import KeyRole

keys = typer.Typer(help="Make, list, rename and revoke API keys.", no_args_is_help=True)

KeyId = Annotated[str, typer.Argument(help="From `keys list`.")]


def migrate(config: Config = None) -> None:
    """Create or update the tables, topics and bucket. Safe to repeat."""
    import asyncio

    from jobrelay.cli.output import tell
    from jobrelay.cli.setup import settings_for_command
    from jobrelay.kafka.topic_faults import in_words
    from jobrelay.kafka.topics import topic_faults
    from jobrelay.operations.setup import prepare_servers
    from jobrelay.schemas.errors import JobrelayError

    settings = settings_for_command(config)
    lines = asyncio.run(prepare_servers(settings))
    faults = topic_faults(settings)
    lines += [f"Warning: {problem} {fix}" for problem, fix in in_words([it for it in faults if not it.is_grave])]
    grave = [f"  {problem} {fix}" for problem, fix in in_words([it for it in faults if it.is_grave])]
    for line in lines if lines or grave else ["Everything is up to date."]:
        tell(line)
    if grave:
        raise JobrelayError("\n".join(["These topics must be changed, by a Kafka user who may:", *grave]))


@keys.command("create")
def create_key(
    tenant: Annotated[str, typer.Option(help="Whose jobs the key makes and sees.")],
    name: Annotated[str | None, typer.Option(help="Who or what holds it. Reviews and the action log show it.")] = None,
    expires: Annotated[
        str | None, typer.Option(metavar="TIME", help="A time, or a lifetime such as 90d. Default: never.")
    ] = None,
    operator: Annotated[bool, typer.Option("--operator", help="Let it see and steer all tenants' jobs.")] = False,
    subscriber: Annotated[
        bool, typer.Option("--subscriber", help="Let it read all tenants' jobs and files, and change nothing.")
    ] = False,
    config: Config = None,
    as_json: Json = False,
) -> None:
    """Print a new key, alone on standard output. It cannot be shown again."""
    from jobrelay.cli.output import plain, print_json, tell
    from jobrelay.cli.setup import with_database
    from jobrelay.ledger import keys as stored

    if operator and subscriber:
        raise typer.BadParameter("A key is an operator's or a subscriber's, not both.")
    role: KeyRole = "operator" if operator else "subscriber" if subscriber else "tenant"
    expires_at = parse_time("--expires", expires, ahead=True)
    key_id, key = with_database(config, lambda database: stored.create_key(database, tenant, role, name, expires_at))
    tell(f"Made {key_id} for the tenant {tenant}." + (f" It expires at {plain(expires_at)}." if expires_at else ""))
    if as_json:
        return print_json(
            [{"key_id": key_id, "tenant": tenant, "role": role, "name": name, "expires_at": expires_at, "key": key}]
        )
    return print(key)


@keys.command("list")
def list_keys(config: Config = None, as_json: Json = False) -> None:
    """List keys by their ids. A key's last use is right to within a minute."""
    from jobrelay.cli.output import print_json, print_table
    from jobrelay.cli.setup import with_database
    from jobrelay.ledger import keys as stored

    found = with_database(config, stored.list_keys)
    if as_json:
        return print_json(found)
    rows = [
        (it.key_id, it.tenant, it.role, it.created_at, it.revoked_at, it.expires_at, it.last_used_at, it.name)
        for it in found
    ]
    columns = ("key", "tenant", "role", "created", "revoked", "expires", "last used", "name")
    return print_table(columns, rows, empty="No keys yet.")


@keys.command("rename")
def rename_key(
    key_id: KeyId, name: Annotated[str, typer.Argument(help="Who or what holds it.")], config: Config = None
) -> None:
    """Give a key a name. What it has already done keeps the old one."""
    from jobrelay.cli.output import tell
    from jobrelay.cli.setup import with_database
    from jobrelay.ledger import keys as stored

    with_database(config, lambda database: stored.rename_key(database, key_id, name))
    tell(f"Renamed {key_id}.")


@keys.command("revoke")
def revoke_key(key_id: KeyId, config: Config = None) -> None:
    """Revoke a key. It stops working within a second."""
    from jobrelay.cli.output import tell
    from jobrelay.cli.setup import with_database
    from jobrelay.ledger import keys as stored
    from jobrelay.ledger.database import Database
    from jobrelay.settings.loading import load_settings
    from jobrelay.streams.revocations import send_revocations

    async def revoke(database: Database) -> None:
        await stored.revoke_key(database, key_id)
        await send_revocations(database, load_settings(config).kafka)

    with_database(config, revoke)
    tell(f"Revoked {key_id}.")


@keys.command("receiver")
def receiver_key(config: Config = None) -> None:
    """Print the receiver_key, which a process that only receives webhooks takes in place of secret_key."""
    from jobrelay.cli.setup import settings_for_command
    from jobrelay.net import tokens

    print(",".join(key.hex() for key in tokens.receiver_keys(settings_for_command(config))))
