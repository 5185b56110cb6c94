"""Why a file could not be copied, where trying again as before may not help."""

from jobrelay.schemas.errors import JobrelayError


class FileRefused(JobrelayError):
    """A check refuses the file."""


class FileTooLarge(FileRefused):
    def __init__(self, bytes_max: int) -> None:
        super().__init__(f"A file is over limits.file_bytes_max ({bytes_max} bytes).")


class LinkDead(JobrelayError):
    """The host answered, and the link leads to no file just now."""


class NoFile(JobrelayError):
    """What looked like a file is none, so it stays in the output as it is."""
