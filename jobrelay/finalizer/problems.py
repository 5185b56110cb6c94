"""The reasons why a file cannot be copied, for which a plain retry may not help."""

from jobrelay.schemas.errors import JobrelayError


class FileRefused(JobrelayError):
    """A check refuses the file."""


class FileTooLarge(FileRefused):
    def __init__(self, bytes_max: int) -> None:
        super().__init__(f"A file is over limits.file_bytes_max ({bytes_max} bytes).")


class LinkDead(JobrelayError):
    """The host answered, and the link leads to no file just now."""


class NoFile(JobrelayError):
    """The string looked like a file and is none, so it stays in the output as it is."""
