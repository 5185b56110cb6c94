"""Why a file could not be copied, where trying again as before will not help."""

from jobrelay.schemas.errors import JobrelayError


class FileRefused(JobrelayError):
    """A check refuses the file."""


class LinkDead(JobrelayError):
    """The link leads to no file. `is_gone` if the host says so plainly, rather than refusing us."""

    def __init__(self, message: str, *, is_gone: bool) -> None:
        super().__init__(message)
        self.is_gone = is_gone


class FileTooLarge(FileRefused):
    def __init__(self, bytes_max: int) -> None:
        super().__init__(f"A file is over limits.file_bytes_max ({bytes_max} bytes).")
