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
    run_seconds: Seconds | None = None  # The job is `processing` for this long. The default is the simulator's.
    start_seconds: Seconds = 0  # The job is `starting` for this long.
    hold: bool | Literal["starting"] = False  # The job stays `processing`, or "starting", until `finish` or a cancel.
    # The end may also be `failed`, `canceled`, another of the simulator's `ends`, or any text, which shows as an
    # unknown status. These have an output only if `shape`, `files` or `output` is set.
    status: str = "succeeded"
    immediate: bool = False  # The job ends before the create's reply.
    # `linked_tokens` has a link among its tokens, `cited` has links to pages beside its files, and `data_like_text` has
    # prose that begins like a `data:` URI. The default is the provider's.
    shape: Shape | None = None
    files: Annotated[int, msgspec.Meta(ge=0, le=100_000)] | None = None
    file_bytes: Annotated[int, msgspec.Meta(ge=PNG_BYTES_MIN)] = 64 * 1024
    # A `.safetensors` file holds weights, a `.srt` file subtitles, and any other an image.
    names: tuple[FileName, ...] = ()
    presigned: bool = False  # Links are an object store's, with a signed query and no extension.
    gone: tuple[Annotated[int, msgspec.Meta(ge=0)], ...] = ()  # The files with these indexes get 404 for good.
    output: Any = msgspec.UNSET  # This is returned as it is.
    logs_bytes: Annotated[int, msgspec.Meta(ge=0, le=2**30)] = 380
    reject: str | None = None  # The create is refused as invalid with this detail, and is not billed.
    webhook_before_reply: bool = False  # The webhook of the end comes before the create's reply.
    tokens: tuple[str, ...] = ()  # Output and logs grow by one at even intervals, or with each `step` of a held job.
    progress: str | None = None  # Runpod shows this as a running job's `output`.
    bar_seconds: Seconds = 0  # The logs end in a progress bar, as tqdm prints it, which fills in this time.
    error_code: str | None = None  # OpenAI and Runway give this as a failure's code.
    failed_rows: Annotated[int, msgspec.Meta(ge=0)] = 0  # This many rows of an OpenAI batch go to its error file.
    metrics: dict[str, float] = {}  # These are added to the job's metrics or usage.
    nan_metric: bool = False  # Status reads and webhooks have `NaN` in `metrics`.
    cut_logs: bool = False  # Their `logs` have cut UTF-8 and half a surrogate pair.
    extra: dict[str, Any] = {}  # These fields are added to replies and webhooks.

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
