"""The store that the settings name."""

from pathlib import Path
from urllib.parse import unquote

from jobrelay.settings import StorageSettings
from jobrelay.storage.base import Store
from jobrelay.storage.directory import DirectoryStore
from jobrelay.storage.s3 import S3Store


def open_store(settings: StorageSettings) -> Store:
    """Does no I/O: `check` tells whether the store works."""
    if settings.url.startswith("s3://"):
        return S3Store(settings)
    return DirectoryStore(Path(unquote(settings.url.removeprefix("file://"))))
