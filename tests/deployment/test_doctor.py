import asyncio
import errno
import os
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import orjson
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource, ResourceType

from jobrelay.adapters.registry import open_adapters
from jobrelay.local.ports import free_port
from jobrelay.operations.doctor import kafka
from jobrelay.operations.doctor.database import check_database
from jobrelay.operations.doctor.provider import check_provider
from jobrelay.operations.doctor.public_url import check_public_url
from jobrelay.operations.doctor.store import CONTENT, check_store
from jobrelay.settings.loading import load_settings
from jobrelay.storage import directory
from tests.support.waiting import eventually


@asynccontextmanager
async def serving(answer):
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    async with TestServer(app, host="127.0.0.1") as server:
        yield f"http://127.0.0.1:{server.port}"


async def check_replicate(settings):
    adapter = open_adapters(settings)["replicate"]
    async for finding in check_provider(adapter):
        yield finding
    await adapter.close()


async def failures(relay, check, changes=None):
    """What fails with these settings changed, each with its fix, as one text."""
    variables = {f"JOBRELAY_{name.upper().replace('.', '__')}": value for name, value in (changes or {}).items()}
    failed = [it async for it in check(load_settings(None, relay.variables | variables)) if it.status == "failed"]
    assert all(it.fix for it in failed)
    return " ".join(f"{it.detail} {it.fix}" for it in failed)


@pytest.mark.usefixtures("with_fsync")
async def test_doctor_passes_a_sound_installation_and_names_each_fault_with_its_fix(relay, s3_server, monkeypatch):
    done = await relay.command("doctor", "--json")
    found = {(it["check"], it["status"]) for it in map(orjson.loads, done.stdout.splitlines())}
    sound = ["settings", "database", "clock", "ledger", "kafka", "topics", "acls", "transactions", "storage"]
    alone = {("kafka", "warning"), ("replication", "skipped")}  # There is one broker, and no replica.
    assert found == {(check, "ok") for check in [*sound, "provider replicate", "public_url"]} | alone
    assert not relay.sim.bills and not await relay.records("provider-events") and not await relay.objects("doctor/")
    assert await relay.sql("SELECT (SELECT count(*) FROM jobs) + (SELECT count(*) FROM dead_letters)") == [(0,)]

    monkeypatch.setattr(kafka, "CONNECT_SECONDS", 2)
    nowhere = f"127.0.0.1:{free_port()}"
    assert "Connection refused" in await failures(relay, kafka.check_kafka, {"kafka.bootstrap_servers": nowhere})
    monkeypatch.undo()

    bucket = {f"storage.{name}": value for name, value in s3_server.settings(relay.name).items()}
    api_only = await relay.start(["api"])
    cases = [
        (check_database, {"database.url": f"postgresql://{nowhere}/x"}, "Connection refused"),
        (check_database, {"database.url": relay.cluster.postgres.url}, "jobrelay migrate"),
        (
            check_database,
            {"database.url": f"{relay.database_url}?options=-csynchronous_commit%3Doff"},
            "paid for twice",
        ),
        (
            check_database,
            {"database.url": f"{relay.database_url}?options=-cdefault_transaction_read_only%3Don"},
            "primary",
        ),
        (check_database, {"database.url": f"{relay.database_url}?options=-crole%3Dpg_read_all_data"}, "Grant SELECT"),
        (kafka.check_kafka, {"kafka.topic_prefix": "never-migrated"}, "lacks the topics"),
        (check_store, bucket, "does not exist"),
        (check_replicate, {"providers.replicate.api_key": "r8_wrong"}, "providers.replicate.api_key"),
        (check_replicate, {"providers.replicate.base_url": f"http://{nowhere}"}, "providers.replicate.base_url"),
        (check_public_url, {"secret_key": "not the key of the receiver"}, "another secret_key"),
        (check_public_url, {"public_url": api_only.url}, "runs no receiver"),
        (check_public_url, {"public_url": f"http://{nowhere}"}, "cannot connect"),
        (check_public_url, {"providers.new.kind": "replicate", "providers.new.api_key": "k"}, "lacks this account"),
    ]
    said = await asyncio.gather(*(failures(relay, check, changes) for check, changes, _ in cases))
    assert [(cause, text) for (_, _, cause), text in zip(cases, said, strict=True) if cause not in text] == []

    await with_stand_ins(relay, bucket)
    await with_broken_servers(relay)


async def with_stand_ins(relay, bucket):
    async def redirect(request):
        """It is also three minutes ahead."""
        date = format_datetime(datetime.now(UTC) + timedelta(minutes=3), usegmt=True)
        return web.Response(status=308, headers={"Location": f"https://www.example.com{request.path}", "Date": date})

    async def welcome(request):
        return web.Response(text="Welcome")

    async def put_and_read_only(request):
        if request.method == "POST" or request.query:
            return web.Response(
                status=403, content_type="application/xml", text="<Error><Code>AccessDenied</Code></Error>"
            )
        return web.Response(body=CONTENT)

    async with serving(redirect) as moved, serving(welcome) as website, serving(put_and_read_only) as endpoint:
        assert "redirects to https://www.example.com, " in await failures(
            relay, check_public_url, {"public_url": moved}
        )
        assert "other than a receiver" in await failures(relay, check_public_url, {"public_url": website})
        said = await failures(relay, check_store, bucket | {"storage.endpoint": endpoint})
        assert ("s3:ListBucket." in said, "s3:DeleteObject" in said, "s3:GetObject" in said) == (True, True, False)

    async def ahead(request):
        return web.Response(status=401, headers={"Date": (await redirect(request)).headers["Date"]})

    async with serving(ahead) as provider:
        assert "seconds behind" in await failures(relay, check_replicate, {"providers.replicate.base_url": provider})


async def with_broken_servers(relay):
    await relay.stop_all()
    await relay.sql("UPDATE publisher SET halted = 'a test says so'")
    admin = AdminClient({"bootstrap.servers": relay.settings.kafka.bootstrap_servers})
    entry = ConfigEntry("cleanup.policy", "delete", incremental_operation=AlterConfigOpType.SET)
    markers = ConfigResource(ResourceType.TOPIC, f"{relay.name}.publisher-markers", incremental_configs=[entry])
    admin.incremental_alter_configs([markers])[markers].result()
    await eventually(lambda: failures(relay, kafka.check_kafka))

    said = (await relay.command("doctor", expect=1)).stdout
    assert "Fix: Run `jobrelay recover`." in said and "Fix: Set cleanup.policy=compact." in said
    relay.configure({"kafka.user_name": "typo"})
    said = (await relay.command("doctor", expect=1)).stdout
    assert said.startswith("FAILED  settings") and "Did you mean username?" in said


async def test_a_right_is_advised_only_where_the_store_refused_one(idle_relay, monkeypatch):
    advice = {
        (403, "AccessDenied"): "Allow s3:PutObject.",
        (403, "QuotaExceeded"): "raise its quota.",
        (400, "XMinioAdminBucketQuotaExceeded"): "raise its quota.",
        (507, "XMinioStorageFull"): "raise its quota.",
        (500, "InternalError"): "its free space.",
    }
    bucket = {"url": "s3://bucket", "region": "us-east-1", "access_key": "access", "secret_key": "secret"}
    for (status, code), fix in advice.items():

        async def refuse_puts(request, status=status, code=code):
            await request.read()
            error = {"status": status, "content_type": "application/xml", "text": f"<Error><Code>{code}</Code></Error>"}
            return web.Response(**error if request.method == "PUT" else {})

        async with serving(refuse_puts) as endpoint:
            changes = {f"storage.{name}": value for name, value in (bucket | {"endpoint": endpoint}).items()}
            said = await failures(idle_relay, check_store, changes)
        assert code in said and said.endswith(fix)

    for number, fix in {errno.ENOSPC: "raise its quota.", errno.EACCES: "write the directory."}.items():

        def fail(*_, number=number):
            raise OSError(number, os.strerror(number))

        monkeypatch.setattr(directory._FileUpload, "finish", fail)
        assert (await failures(idle_relay, check_store)).endswith(fix)
