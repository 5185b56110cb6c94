"""The private parts of libraries that we rely on are the ones that were last read.

When a digest differs, read the library's change against the module that uses it, run that module's tests, and only
then enter the new digest and move the pin.
"""

import ast
import hashlib
import inspect
from pathlib import Path
from pkgutil import resolve_name

import pytest
from minio import Minio
from starlette.requests import Request

import jobrelay
from jobrelay.adapters.multipart import multipart
from jobrelay.adapters.types import InputFile

RELIED_ON = {
    "streams/faust_agent.py": {
        "faust.transport.consumer:Consumer": "2a6a37200a4d",
        "faust.transport.consumer:ThreadDelegateConsumer._getmany": "f9d47aa9010b",
        "faust.transport.drivers.aiokafka:Consumer": "959f899e8ebf",
        "faust.streams:Stream.__aiter__": "e815c0e831f1",
        "faust.tables.manager:TableManager": "f6eed12883a3",  # `_NoTables` skips every sleep of this class.
        "mode.threads:WorkerThread": "e213e6b441f9",
        "mode.threads:ServiceThread": "327e312386fa",
    },
    "storage/s3.py": {
        "minio:Minio._create_multipart_upload": "2888757beabd",
        "minio:Minio._upload_part": "83f2cd81396b",
        "minio:Minio._complete_multipart_upload": "a9d0043ab71e",
        "minio:Minio._abort_multipart_upload": "5e18ae12e4ca",
        "minio:Minio._list_multipart_uploads": "7f366994e2c8",
        "minio:Minio._delete_objects": "3abaceefa1a8",
    },
    "kafka/hanging.py": {
        "aiokafka.producer.transaction_manager:TransactionManager.maybe_add_partition_to_txn": "e0a118be379a",
    },
    "ledger/pipeline.py": {
        "psycopg.generators:_send": "b367017b1de9",
        "psycopg.generators:_fetch_many": "041a3852fc9f",
        "psycopg.errors:error_from_result": "e885160cb5be",
        "psycopg.abc:Transformer": "5ff60ff856a2",
        "psycopg:AsyncConnection.wait": "411360bf98fd",
    },
}
PARTS = [(module, name, digest) for module, parts in RELIED_ON.items() for name, digest in parts.items()]


def digest_of(name):
    return hashlib.sha256(inspect.getsource(resolve_name(name)).encode()).hexdigest()[:12]


@pytest.mark.parametrize(("module", "name", "digest"), PARTS, ids=[name for _, name, _ in PARTS])
def test_a_private_part_has_not_changed(module, name, digest):
    assert digest_of(name) == digest, f"{name} has changed. Check jobrelay/{module} against it."


def test_each_library_has_one_module_that_uses_its_private_parts():
    owners = dict.fromkeys(["faust", "mode"], "streams/faust_agent.py")
    owners |= dict.fromkeys(["generators", "error_from_result"], "ledger/pipeline.py")
    owners["_txn_manager"] = "kafka/hanging.py"
    owners |= {name: "storage/s3.py" for name in vars(Minio) if name[0] == "_" and name[1] != "_"}
    root, found = Path(jobrelay.__file__).parent, set()
    for path in root.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            names = []
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
            elif isinstance(node, ast.Attribute) and node.attr not in ("faust", "mode"):
                names = [] if ast.unparse(node.value) == "self" else [node.attr]
            used = {name.partition(".")[0] for name in names} & owners.keys()
            found |= {(owners[name], path.relative_to(root).as_posix()) for name in used}
    assert found == {(module, module) for module in RELIED_ON}


async def test_a_multipart_body_has_its_stated_length_and_parses_back():
    def file(name, *pieces):
        async def chunks():
            for piece in pieces:
                yield piece

        return InputFile(name, "image/png", sum(map(len, pieces)), chunks)

    texts = {"prompt": 'a "café"\r\n--', "two words": ""}
    body, headers = multipart({"file[]": file("ü.png", b"\0\r\n", b"--b"), **texts, "mask": file("empty.png")})
    sent = b"".join([chunk async for chunk in body])
    assert len(sent) == body.size

    async def receive():
        return {"type": "http.request", "body": sent}

    request = Request({"type": "http", "headers": [(b"content-type", headers["Content-Type"].encode())]}, receive)
    async with request.form() as form:
        parsed = {
            name: it if isinstance(it, str) else (it.filename, it.content_type, await it.read())
            for name, it in form.items()
        }
    assert parsed == {"file[]": ("ü.png", "image/png", b"\0\r\n--b"), **texts, "mask": ("empty.png", "image/png", b"")}


async def test_a_name_cannot_add_a_header_to_a_multipart_body():
    body, _ = multipart({'a"\r\nX-Added: 1': "text"})
    assert b'name="a%22%0D%0AX-Added: 1"\r\n\r\ntext' in b"".join([chunk async for chunk in body])
