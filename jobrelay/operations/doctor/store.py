"""Checks each right that we need in the store, on one small object that is then deleted."""

import time
from contextlib import AsyncExitStack

from jobrelay.net.hosts import HostRules
from jobrelay.net.http import GuardedClient
from jobrelay.operations.doctor.findings import Finding, Findings
from jobrelay.operations.doctor.public_url import REPLY_BYTES_MAX, TIMEOUT_SECONDS
from jobrelay.schemas.errors import JobrelayError
from jobrelay.schemas.names import new_id
from jobrelay.settings import Settings
from jobrelay.storage.base import Store, StoreDenies, StoreFull, one_chunk, read_whole
from jobrelay.storage.open import open_store
from jobrelay.storage.s3_removal import VERSION_RIGHTS

CONTENT = b"Written by `jobrelay doctor`, and safe to delete.\n"
_FETCH = "fetch a presigned URL"  # It goes another way than the other steps, so any failure is about that way.


class _Probe:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._folder = f"doctor/{new_id('probe')}/"  # This is outside `assets/`, which the audit reads.
        self.key = f"{self._folder}probe.txt"

    async def put(self) -> None:
        await self._store.put(self.key, one_chunk(CONTENT), "text/plain")

    async def read(self) -> None:
        if await read_whole(self._store, self.key) != CONTENT:
            raise JobrelayError("It came back changed.")

    async def fetch(self) -> None:
        now = int(time.time())
        if url := await self._store.presign(self.key, now, now + 300, {}):
            http = GuardedClient(HostRules.only_host_of(url), TIMEOUT_SECONDS)
            try:
                reply = await http.call("GET", url, {}, None, bytes_max=REPLY_BYTES_MAX)
            finally:
                await http.close()
            if reply.body != CONTENT:
                raise JobrelayError(f"It answered {reply.status}, without the object.")

    async def list(self) -> None:
        if [key async for key in self._store.keys(self._folder)] != [self.key]:
            raise JobrelayError("The listing leaves it out.")

    async def sweep(self) -> None:
        await self._store.discard_unfinished(self._folder)

    async def delete(self) -> None:
        await self._store.clear(self._folder)


async def check_store(settings: Settings) -> Findings:
    is_bucket = settings.storage.url.startswith("s3://")

    def failure(step: str, error: JobrelayError, right: str) -> Finding:
        if isinstance(error, StoreFull):
            fix = "The store is full. Free some space, or raise its quota."
        elif isinstance(error, StoreDenies) or step == _FETCH:
            fix = f"Allow {right}." if is_bucket else "Let this user read and write the directory."
        else:
            fix = "No right was refused. Look at the store's own log, its health and its free space."
        return Finding("storage", "failed", f"Cannot {step}: {error}", fix)

    async with AsyncExitStack() as cleanup:
        store = open_store(settings.storage)
        cleanup.push_async_callback(store.close)
        probe = _Probe(store)
        try:
            await store.check()
        except JobrelayError as error:
            fix = "Check storage.url" + (", the endpoint, the credentials, and s3:ListBucket." if is_bucket else ".")
            yield Finding("storage", "failed", str(error), fix)
            return
        try:
            await probe.put()
        except JobrelayError as error:
            yield failure("put an object", error, "s3:PutObject")
            return
        failures = []
        for step, run, right in (
            ("read an object", probe.read, "s3:GetObject"),
            (_FETCH, probe.fetch, "requests to storage.public_url, with their Host unchanged"),
            ("list objects", probe.list, "s3:ListBucket"),
            ("list unfinished uploads", probe.sweep, "s3:ListBucketMultipartUploads"),
            (f"delete {probe.key}", probe.delete, f"s3:DeleteObject, and in a versioned bucket {VERSION_RIGHTS}"),
        ):
            try:
                await run()
            except JobrelayError as error:
                failures.append(failure(step, error, right))
    for finding in failures or [Finding("storage", "ok", "Put, read, listed and deleted an object.")]:
        yield finding
