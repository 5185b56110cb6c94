"""Removes objects from a bucket for good. Where the bucket keeps versions, a plain delete only hides the bytes."""

from collections import Counter
from collections.abc import Callable

from minio import Minio
from minio.deleteobjects import DeletedObject, DeleteObject, DeleteResult
from minio.error import S3Error

from jobrelay.schemas.errors import Unavailable
from jobrelay.storage.base import StoreDenies

VERSION_RIGHTS = "s3:ListBucketVersions and s3:DeleteObjectVersion"
DELETES_PER_CALL = 1000
# The version of an object that was put while versioning was off.
NULL = "null"


class VersionsStay(StoreDenies):
    def __init__(self, bucket_title: str) -> None:
        super().__init__(f"{bucket_title} keeps versions, and erasing them takes {VERSION_RIGHTS}, and no Object Lock.")


class Removal:
    """Deletes objects with all their versions. It needs `VERSION_RIGHTS` only in a bucket that has versions."""

    def __init__(self, client: Minio, bucket: str, title: str, delete_objects: Callable[..., DeleteResult]) -> None:
        self._delete_objects = delete_objects
        self._client = client
        self._bucket = bucket
        self._title = title

    def remove(self, prefix: str, is_chosen: Callable[[str], bool]) -> None:
        try:
            versions = self._list(prefix, is_chosen, with_versions=True)
        except S3Error as error:
            if error.code not in ("AccessDenied", "NotImplemented"):
                raise
            names = [name for name, _ in self._list(prefix, is_chosen, with_versions=False)]
            # Check before deleting. A plain delete would hide the object from the listing, and a retry would then
            # report success with the bytes still there.
            if error.code == "AccessDenied" and any(map(self._has_version, names)):
                raise VersionsStay(self._title) from None
            if self._delete_plainly(names):
                raise VersionsStay(self._title) from None
            return
        counts = Counter(name for name, _ in versions)
        plain = {name for name, version in versions if version == NULL and counts[name] == 1}
        rest = {(name, version) for name, version in versions if name not in plain}
        for hidden in self._delete_plainly(sorted(plain)):
            rest |= {(hidden.name, NULL), (hidden.name, hidden.delete_marker_version_id or NULL)}
        self._delete([DeleteObject(name, version) for name, version in sorted(rest)])

    def _list(self, prefix: str, is_chosen: Callable[[str], bool], *, with_versions: bool) -> list[tuple[str, str]]:
        """Return names and version ids. Delete markers count as versions."""
        return [
            (found.object_name, found.version_id or NULL)
            for found in self._client.list_objects(self._bucket, prefix, recursive=True, include_version=with_versions)
            if found.object_name and not found.is_dir and is_chosen(found.object_name)
        ]

    def _has_version(self, name: str) -> bool:
        try:
            return self._client.stat_object(self._bucket, name).version_id not in (None, NULL)
        except S3Error as error:
            if error.code != "NoSuchKey":
                raise
            return False

    def _delete_plainly(self, names: list[str]) -> list[DeletedObject]:
        """Delete by name. Returns the objects that were only hidden, because the bucket keeps versions."""
        return [it for it in self._delete([DeleteObject(name) for name in names]) if it.delete_marker]

    def _delete(self, objects: list[DeleteObject]) -> list[DeletedObject]:
        deleted = []
        for start in range(0, len(objects), DELETES_PER_CALL):
            result = self._delete_objects(self._bucket, objects[start : start + DELETES_PER_CALL])
            for refusal in result.error_list:
                if refusal.code == "AccessDenied" and objects[0].version_id:
                    raise VersionsStay(self._title)
                if refusal.code not in ("NoSuchKey", "NoSuchVersion"):
                    kind = StoreDenies if refusal.code == "AccessDenied" else Unavailable
                    raise kind(f"{self._title} refused to delete an object: {refusal.code}.")
            deleted += result.object_list
        return deleted
