"""A store in an S3 bucket, and the only module that uses minio's private methods.

An object of one block is a single PUT, and a larger one is a multipart upload, so a reader never sees part of one. The
upload of a killed process stays hidden until `discard_unfinished` aborts it.

minio has no public call to send one part, or to list or abort uploads. Its `put_object` pulls from a blocking stream,
so it would hold a thread for as long as a large download stalls. Its `remove_objects` does not tell whether it only
left a delete marker.
"""

from collections.abc import Collection, Generator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from http.client import HTTPException
from io import BytesIO
from xml.etree.ElementTree import ParseError

from minio import Minio
from minio.datatypes import Part
from minio.error import MinioException, S3Error
from minio.helpers import check_bucket_name
from urllib3.exceptions import HTTPError, MaxRetryError, NewConnectionError

from jobrelay.runtime.batching import Batcher
from jobrelay.schemas.errors import SettingsError, Unavailable
from jobrelay.settings import MIB, StorageSettings
from jobrelay.storage.base import ObjectMissing, StoreDenies, StoreFull
from jobrelay.storage.s3_client import AWS_ENDPOINT, connection_pool, make_client
from jobrelay.storage.s3_removal import Removal
from jobrelay.storage.threaded import ThreadedStore, checked_folder

READ_BYTES = MIB

Unfinished = tuple[str, str]  # This is an object's name and its upload's id.
# A gateway may answer a full bucket with a 403 too, so the code tells them apart.
_KINDS: dict[str, type[Unavailable]] = {
    "AccessDenied": StoreDenies,
    "QuotaExceeded": StoreFull,
    "XMinioAdminBucketQuotaExceeded": StoreFull,
    "XMinioStorageFull": StoreFull,
}


class S3Store(ThreadedStore):
    block_bytes = 8 * MIB  # S3 allows 10,000 parts, so an object can be 78 GiB.
    failures = (MinioException, HTTPError, HTTPException, OSError, ParseError, ValueError)

    def __init__(self, settings: StorageSettings) -> None:
        super().__init__()
        self._bucket, _, prefix = settings.url.removeprefix("s3://").partition("/")
        self._prefix = "".join(f"{part}/" for part in prefix.split("/") if part)
        try:
            check_bucket_name(self._bucket)
        except ValueError:
            raise SettingsError("storage.url: what follows s3:// is not a valid bucket name") from None
        self._name = f"The bucket {self._bucket} at {settings.endpoint or AWS_ENDPOINT}"
        self._connections = connection_pool()
        self._client = make_client(settings, self._connections)
        # A signature covers the host, so the address that browsers use needs a client of its own. It only signs.
        self._signer = make_client(settings, self._connections, settings.public_url) if settings.public_url else None
        self._removal = Removal(self._client, self._bucket, self._name, self._client._delete_objects)
        self._listings = Batcher(self._list_unfinished)  # Sweeps that run together share one listing.

    async def presign(self, key: str, valid_from: int, expires_at: int, headers: Mapping[str, str]) -> str | None:
        if self._signer is None:
            return None
        sign = partial(
            self._signer.presigned_get_object,
            self._bucket,
            self._prefix + key,
            timedelta(seconds=expires_at - valid_from),
            {f"response-{name}": value for name, value in headers.items()},
            datetime.fromtimestamp(valid_from, UTC),
        )
        return await self._run(sign)  # It may have to fetch a role's credentials.

    async def discard_unfinished(self, prefix: str) -> None:
        folder = self._prefix + checked_folder(prefix)
        for name, upload_id in await self._listings.submit(None):
            if name.startswith(folder):
                await self._run(_abort, self._client, self._bucket, name, upload_id)

    async def close(self) -> None:
        await super().close()
        self._connections.clear()

    def _prepare(self) -> None:
        if self._client.bucket_exists(self._bucket):
            return
        try:
            self._client.make_bucket(self._bucket)
        except S3Error:
            # Servers differ in how they answer the loser of a race to make it.
            if not self._client.bucket_exists(self._bucket):
                raise

    def _check(self) -> None:
        if not self._client.bucket_exists(self._bucket):
            raise self._not_prepared()

    def _upload(self, key: str, content_type: str) -> "_ObjectUpload":
        if not (content_type and content_type.isascii() and content_type.isprintable()):
            content_type = "application/octet-stream"
        return _ObjectUpload(self._client, self._bucket, self._prefix + key, content_type)

    def _read(self, key: str, start: int, length: int | None) -> Generator[bytes]:
        try:
            # To minio a length of zero means all. One byte is enough to learn whether the object exists.
            asked = 0 if length is None else max(length, 1)
            response = self._client.get_object(self._bucket, self._prefix + key, offset=start, length=asked)
        except S3Error as error:
            if error.code == "NoSuchKey":
                raise ObjectMissing(f"The store has no object {key}.") from None
            if error.code == "InvalidRange":
                return
            raise
        try:
            if length != 0:
                yield from response.stream(READ_BYTES, decode_content=False)
        finally:
            response.close()
            response.release_conn()

    def _keys(self, prefix: str) -> Generator[str]:
        for found in self._client.list_objects(self._bucket, self._prefix + prefix, recursive=True):
            if found.object_name and not found.is_dir:
                yield found.object_name.removeprefix(self._prefix)

    def _delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            self._removal.remove(self._prefix + key, (self._prefix + key).__eq__)

    def _clear(self, prefix: str, keep: Collection[str]) -> None:
        self._removal.remove(self._prefix + prefix, lambda name: name.removeprefix(self._prefix) not in keep)

    async def _list_unfinished(self, callers: list[None]) -> list[list[Unfinished]]:
        return [await self._run(list, self._unfinished())] * len(callers)

    def _unfinished(self) -> Generator[Unfinished]:
        """List all the bucket's uploads, which are few. MinIO accepts a prefix only if it is an object's full name."""
        key_marker = upload_marker = None
        while True:
            page = self._client._list_multipart_uploads(
                self._bucket, key_marker=key_marker, upload_id_marker=upload_marker
            )
            yield from ((upload.object_name, upload.upload_id) for upload in page.uploads if upload.upload_id)
            if not page.is_truncated:
                return
            key_marker, upload_marker = page.next_key_marker, page.next_upload_id_marker

    def _unavailable(self, error: Exception) -> Unavailable:
        # Report only codes and class names, because a server's message can quote the request and its credentials.
        if isinstance(error, S3Error):
            if error.code == "NoSuchBucket":
                return self._not_prepared()
            kind = _KINDS.get(error.code or "", Unavailable)
            return kind("The store is unavailable", f"{self._name} answered {error.code}.")
        cause = error.reason if isinstance(error, MaxRetryError) else error
        if isinstance(cause, NewConnectionError):
            return Unavailable("The store is unavailable", f"{self._name} cannot be reached.")
        return Unavailable("The store is unavailable", f"{self._name} failed: {type(cause).__name__}.")

    def _not_prepared(self) -> Unavailable:
        return Unavailable("The store is unavailable", f"{self._name} does not exist. Run `jobrelay migrate`.")


class _ObjectUpload:
    def __init__(self, client: Minio, bucket: str, name: str, content_type: str) -> None:
        self._client = client
        self._object = (bucket, name)
        self._content_type = content_type
        self._upload_id: str | None = None
        self._parts: list[Part] = []

    def append(self, block: bytes) -> None:
        if self._upload_id is None:
            self._upload_id = self._client._create_multipart_upload(*self._object, {"Content-Type": self._content_type})
        number = len(self._parts) + 1
        etag = self._client._upload_part(*self._object, block, None, self._upload_id, number)
        self._parts.append(Part(number, etag))

    def finish(self, last_block: bytes) -> None:
        if self._upload_id is None:
            self._client.put_object(
                *self._object, BytesIO(last_block), len(last_block), self._content_type, part_size=S3Store.block_bytes
            )
            return
        self.append(last_block)
        # S3 can fail this call in the body of a 200, which minio does not notice.
        if not self._client._complete_multipart_upload(*self._object, self._upload_id, self._parts).etag:
            raise Unavailable("The bucket failed to join the parts of an upload.")

    def abort(self) -> None:
        if self._upload_id is not None:
            _abort(self._client, *self._object, self._upload_id)


def _abort(client: Minio, bucket: str, name: str, upload_id: str) -> None:
    try:
        client._abort_multipart_upload(bucket, name, upload_id)
    except S3Error as error:
        if error.code != "NoSuchUpload":
            raise
