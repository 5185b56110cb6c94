from jobrelay.ledger.keys import find_key, revoke_key
from jobrelay.operations.setup import open_database


async def key_id_of(relay, key):
    async with open_database(relay.settings) as database:
        return (await find_key(database, key)).key_id


async def revoke(relay, key):
    async with open_database(relay.settings) as database:
        await revoke_key(database, (await find_key(database, key)).key_id)
