"""What a job's input may ask of the simulator, under the key "sim"."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

import msgspec

from jobrelay.sim.faults import Seconds
from jobrelay.sim.png import PNG_BYTES_MIN
from jobrelay.sim.refusal import convert

TextShape = Literal["text", "tokens", "linked_tokens", "data_like_text", "none"]
Shape = Literal["file", "list", "object", "nested", "cited", "data_uri", "base64", "raw", TextShape]
FileName = Annotated[str, msgspec.Meta(pattern=r"^[^/?#%{}]+$")]

_WITHOUT_FILES = get_args(TextShape)


class Script(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    run_seconds: Seconds | None = None
    start_seconds: Seconds = 0
    hold: bool | Literal["starting"] = False
    status: str = "succeeded"
    immediate: bool = False
    shape: Shape | None = None
    files: Annotated[int, msgspec.Meta(ge=0, le=100_000)] | None = None
    file_bytes: Annotated[int, msgspec.Meta(ge=PNG_BYTES_MIN)] = 64 * 1024
    names: tuple[FileName, ...] = ()
    presigned: bool = False
    gone: tuple[Annotated[int, msgspec.Meta(ge=0)], ...] = ()
    output: Any = msgspec.UNSET
    logs_bytes: Annotated[int, msgspec.Meta(ge=0, le=2**30)] = 380
    reject: str | None = None
    webhook_before_reply: bool = False
    tokens: tuple[str, ...] = ()
    progress: str | None = None
    bar_seconds: Seconds = 0
    error_code: str | None = None
    failed_rows: Annotated[int, msgspec.Meta(ge=0)] = 0
    metrics: dict[str, float] = {}
    nan_metric: bool = False
    cut_logs: bool = False
    extra: dict[str, Any] = {}

    @property
    def names_output(self) -> bool:
        return self.shape is not None or self.files is not None or self.output is not msgspec.UNSET

    @property
    def file_count(self) -> int:
        if self.output is not msgspec.UNSET or self.tokens or self.shape in _WITHOUT_FILES:
            return 0
        return 1 if self.files is None or self.shape in ("file", "raw") else self.files


UNSCRIPTED = Script()


def script_of(input: Mapping[str, object]) -> Script:
    return convert(input["sim"], Script, "input.sim") if "sim" in input else UNSCRIPTED
