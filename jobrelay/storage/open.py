"""Opens the store that the settings name."""

from pathlib import Path
from urllib.parse import unquote

from jobrelay.settings import StorageSettings
from jobrelay.storage.base import Store
from jobrelay.storage.directory import DirectoryStore
from jobrelay.storage.s3 import S3Store


def open_store(settings: StorageSettings) -> Store:
    """This does no I/O. Call the store's `check` to learn whether it works."""
    if settings.url.startswith("s3://"):
        return S3Store(settings)
    return DirectoryStore(Path(unquote(settings.url.removeprefix("file://"))))
