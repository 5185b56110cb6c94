"""A key's name, expiry and last use."""

import asyncio
import json
from datetime import UTC, datetime, timedelta

from jobrelay.client import calls
from tests.support.console import Person, post_login

STREAM = {"Accept": "text/event-stream"}


async def made(tenant, *options):
    done = await tenant.command("keys", "create", "--tenant", tenant.tenant, "--json", *options)
    return json.loads(done.stdout)


async def stored(tenant, key, column):
    return (await tenant.sql(f"SELECT {column} FROM api_keys WHERE key_id = %s", key["key_id"]))[0][0]


async def test_a_key_has_a_name_and_a_last_use_that_requests_seldom_write(tenant):
    key = await made(tenant, "--name", "Zoë, on call", "--expires", "90d")
    assert timedelta(days=89) < datetime.fromisoformat(key["expires_at"]) - datetime.now(UTC) <= timedelta(days=90)
    assert await stored(tenant, key, "last_used_at") is None

    person = await Person.log_in(tenant, key["key"])
    assert await stored(tenant, key, "last_used_at") is not None
    # A console page reads its key each time. A use that lies ahead stays recent, however slow this test is.
    await tenant.sql("UPDATE api_keys SET last_used_at = '2999-01-01Z' WHERE key_id = %s", key["key_id"])
    version = await stored(tenant, key, "xmin::text")
    await person.get("/reviews")
    assert await stored(tenant, key, "xmin::text") == version

    await tenant.sql("UPDATE api_keys SET last_used_at = '2001-01-01Z' WHERE key_id = %s", key["key_id"])
    async with tenant.holding_locks(f"SELECT FROM api_keys WHERE key_id = '{key['key_id']}' FOR UPDATE"):
        await person.get("/reviews")
    await person.get("/reviews")
    used_at = await stored(tenant, key, "last_used_at")
    assert used_at.year > 2001

    await tenant.command("keys", "rename", key["key_id"], "Dana")
    [line] = [it for it in (await tenant.command("keys", "list")).stdout.splitlines() if key["key_id"] in it]
    assert line.endswith(f"{used_at.astimezone():%Y-%m-%d %H:%M:%S}  Dana")


async def test_a_bad_name_or_expiry_makes_no_key(tenant):
    wrong = {
        ("--name", "two\nlines"): "printable characters",
        ("--expires", "2001-01-01"): "must be in the future",
        ("--expires", "soon"): "a lifetime such as 90d",
    }
    for options, message in wrong.items():
        done = await tenant.command("keys", "create", "--tenant", "never-made", *options, expect=1)
        assert message in done.stderr and not done.stdout
    assert await tenant.sql("SELECT FROM api_keys WHERE tenant = 'never-made'") == []


async def test_a_key_that_expires_ends_its_streams_tokens_and_logins(tenant):
    key, job = await made(tenant, "--expires", "1h"), await tenant.held()
    token = await tenant.client_with(key["key"]).send(calls.token(job_ids=[job.job_id], expires_in_seconds=7200))
    assert token.expires_at <= datetime.fromisoformat(key["expires_at"])
    person, path = await Person.log_in(tenant, key["key"]), f"/v1/jobs/{job.job_id}"
    backend, browser = tenant.http_with(key["key"]), tenant.http_with(token.token)

    async with (
        backend.stream("GET", f"{path}/events", headers=STREAM) as one,
        browser.stream("GET", f"{path}/live", headers=STREAM) as other,
    ):
        assert one.status_code == other.status_code == 200
        await tenant.sql("UPDATE api_keys SET expires_at = now() WHERE key_id = %s", key["key_id"])
        assert b"event: end" not in b"".join(await asyncio.gather(one.aread(), other.aread()))
    for http in (backend, browser):
        answer = await http.get(path, headers={"Prefer": "wait=300"})
        assert answer.status_code == 401 and "expired" in answer.json()["detail"]
    assert "/login" in (await person.get("/reviews", 303)).headers["location"]
    assert (await post_login(tenant.http_with(), key["key"])).status_code == 401
