"""Reads the body of a create. A script travels as JSON in `metadata.sim`, since OpenAI takes no unknown keys."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

from jobrelay.sim.files import Blob
from jobrelay.sim.openai.jobs import Batch, Response
from jobrelay.sim.refusal import convert, decode, invalid
from jobrelay.sim.script import UNSCRIPTED, Script

Key = Annotated[str, msgspec.Meta(max_length=64)]
Value = Annotated[str, msgspec.Meta(max_length=512)]


class Marked(msgspec.Struct, kw_only=True):
    metadata: Annotated[dict[Key, Value], msgspec.Meta(max_length=16)] | None = None

    @property
    def script(self) -> Script | None:
        text = (self.metadata or {}).get("sim")
        return None if text is None else decode(text, Script, "metadata.sim")


class ResponseBody(Marked):
    model: str
    background: bool = False


class BatchBody(Marked, forbid_unknown_fields=True):
    input_file_id: str
    endpoint: str
    completion_window: Literal["24h"]
    output_expires_after: dict[str, Any] | None = None


class Row(msgspec.Struct):
    custom_id: str
    method: Literal["POST"]
    url: str
    body: dict[str, Any]


def parse_response(body: dict[str, Any]) -> Response:
    known = convert(body, ResponseBody, "body")
    if not known.background:
        raise invalid("background", "Only background responses are simulated.")
    return Response(model=known.model, input=body, script=known.script or UNSCRIPTED, metadata=known.metadata or {})


def parse_batch(raw: bytes, uploads: Mapping[str, Blob]) -> Batch:
    body = decode(raw, BatchBody)
    if body.input_file_id not in uploads:
        raise invalid("input_file_id", f"No such file: {body.input_file_id}")
    rows = _valid_rows(uploads[body.input_file_id], body.endpoint)
    # A bad file is accepted, and fails while it is validated.
    script = (body.script or convert(rows[0].body, Marked, "body").script) if rows else Script(status="failed")
    return Batch(
        model="batch",
        input={"endpoint": body.endpoint, "requests": [{"custom_id": row.custom_id, "body": row.body} for row in rows]},
        script=script or UNSCRIPTED,
        metadata=body.metadata or {},
        input_file_id=body.input_file_id,
    )


def _valid_rows(file: Blob, endpoint: str) -> list[Row]:
    try:
        rows = msgspec.json.Decoder(Row).decode_lines(file.data)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return []
    distinct = len({row.custom_id for row in rows}) == len(rows)
    return rows if distinct and all(row.url == endpoint for row in rows) else []
