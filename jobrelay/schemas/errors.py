"""The errors that jobrelay raises on purpose. Each message names its cause and holds no secret."""


class JobrelayError(Exception):
    """Shown to the user as it is, without a traceback."""


class SettingsError(JobrelayError):
    """A setting is missing, mistyped or out of range."""


class Unavailable(JobrelayError):
    """A server that we depend on failed. The same call may work later.

    The whole message may name our servers, and is for the log. A caller is told only `summary`.
    """

    def __init__(self, summary: str, detail: object = None) -> None:
        super().__init__(summary if detail is None else f"{summary}: {detail}")
        self.summary = summary


class Refusal(JobrelayError):
    """A request that will never work as it is. `code` is stable; the message is for people."""

    def __init__(self, status: int, code: str, detail: str, **extra: str) -> None:
        super().__init__(detail)
        self.status = status
        self.code = code
        self.extra = extra
