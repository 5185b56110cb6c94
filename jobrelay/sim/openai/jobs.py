"""The two kinds of job, and how OpenAI's API shows them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

import msgspec

from jobrelay.sim.files import Blob, File, as_base64
from jobrelay.sim.job import OPEN, Job
from jobrelay.sim.outputs import DATA_LIKE_TEXTS, TOKENS, linked_tokens

ERROR = "The simulated model failed."
CODE_OUTPUTS = "code_interpreter_call.outputs"
WINDOW_SECONDS = 24 * 3600
ENDS = {"succeeded": "completed", "canceled": "cancelled", "processing": "in_progress"}


@dataclass(slots=True, kw_only=True, eq=False)
class Response(Job):
    id: str = field(default_factory=lambda: f"resp_{uuid4().hex}")
    metadata: dict[str, str]

    @property
    def in_container(self) -> bool:
        return self.script.shape in ("file", "list", "object", "nested", "cited")

    def has_output(self, status: str) -> bool:
        return status == "incomplete" or Job.has_output(self, status)

    def view(self, status: str, cited_url: str, include: Sequence[str] = ()) -> dict[str, object]:
        error = {"code": self.script.error_code or "server_error", "message": ERROR}
        conversation = self.input.get("conversation")
        output = self._output(cited_url) if self.has_output(status) else []
        if output and isinstance(output, list) and CODE_OUTPUTS in self.input.get("include", ()):
            outputs = [{"type": "logs", "logs": "42"}] if CODE_OUTPUTS in include else None
            output = [{"type": "code_interpreter_call", "id": "ci_1", "outputs": outputs}, *output]
        return {
            **_response(self.id, self.model, output),
            "created_at": int(self.created_at.timestamp()),
            "status": {"starting": "queued", **ENDS}.get(status, status),
            "background": True,
            "conversation": {"id": conversation} if isinstance(conversation, str) else conversation,
            "tools": self.input.get("tools", []),
            "error": error if status == "failed" else None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "metadata": self.metadata,
            "usage": None if status in OPEN else _usage(self, 1),
        }

    def _output(self, cited_url: str) -> object:
        if self.script.output is not msgspec.UNSET:
            return self.script.output
        indexes = range(self.file_count)
        page = {"type": "url_citation", "url": cited_url, "title": "A cited page"}
        if self.in_container:
            place = {"type": "container_file_citation", "container_id": f"cntr_{self.id}"}
            files = [place | {"file_id": f"cfile_{n}", "filename": self.file_name(n)} for n in indexes]
            return [_message([*files, page] if self.script.shape == "cited" else files)]
        if self.script.shape == "linked_tokens":
            return [_message([], linked_tokens(cited_url))]
        if self.script.shape == "data_like_text":
            return [_message([], (text,)) for text in DATA_LIKE_TEXTS]
        if self.script.shape == "none":
            return []
        if not indexes:
            return [_message([page], self.script.tokens or TOKENS)]
        image = {"type": "image_generation_call", "status": "completed", "output_format": "png"}
        return [image | {"id": f"ig_{n}", "result": as_base64(self.file(n))} for n in indexes]


@dataclass(slots=True, kw_only=True, eq=False)
class Batch(Job):
    id: str = field(default_factory=lambda: f"batch_{uuid4().hex}")
    metadata: dict[str, str]
    input_file_id: str

    @property
    def file_count(self) -> int:
        return len(self.files(self.status))

    def file(self, index: int) -> File:
        return self.files(self.status)[index]

    def files(self, status: str) -> list[File]:
        """The output file and the error file, where they have rows. Rows are not in the order of the input."""
        return [
            Blob(f"file-{self.id}-{name}", msgspec.json.Encoder().encode_lines(rows[::-1]), "application/octet-stream")
            for name, rows in zip(("output", "error"), self._rows(status), strict=True)
            if rows
        ]

    def view(self, status: str) -> dict[str, object]:
        word = {"starting": "validating", **ENDS}.get(status, status)
        file_ids = {file.name.rpartition("-")[2]: file.name for file in self.files(status)}
        good, bad = self._rows(status)
        total = 0 if status in ("starting", "failed") else len(self.input["requests"])
        error = {"code": self.script.error_code or "invalid_request", "line": 1, "message": ERROR, "param": None}
        created_at = int(self.created_at.timestamp())
        return {
            "id": self.id,
            "object": "batch",
            "endpoint": self.input["endpoint"],
            "input_file_id": self.input_file_id,
            "completion_window": "24h",
            "status": "cancelling" if status == "processing" and self.cancel_requested else word,
            "created_at": created_at,
            "expires_at": created_at + WINDOW_SECONDS,
            "output_file_id": file_ids.get("output"),
            "error_file_id": file_ids.get("error"),
            "errors": {"object": "list", "data": [error]} if status == "failed" else None,
            "request_counts": {"total": total, "completed": len(good), "failed": len(bad)},
            "metadata": self.metadata,
            "usage": _usage(self, len(good)),
        }

    def _rows(self, status: str) -> tuple[list[object], list[object]]:
        """A batch that is cut short while it runs has finished half of its rows."""
        requests: list[dict[str, Any]] = self.input["requests"]
        if status == "succeeded":
            finished, code = max(0, len(requests) - self.script.failed_rows), "server_error"
        elif status == "expired" or (status == "canceled" and self.started_at):
            finished, code = len(requests) // 2, f"batch_{ENDS.get(status, status)}"
        else:
            return [], []
        rows: list[object] = []
        for number, request in enumerate(requests):
            row = {"id": f"{self.id}_req_{number}", "custom_id": request["custom_id"], "response": None, "error": None}
            if number < finished:
                body = _response(f"resp_{number}", request["body"].get("model"), [_message([])])
                rows.append(row | {"response": {"status_code": 200, "request_id": f"req_{number}", "body": body}})
            else:
                rows.append(row | {"error": {"code": code, "message": "This request was not completed."}})
        return rows[:finished], rows[finished:]


def _usage(job: Job, answers: int) -> dict[str, object]:
    read = int(job.script.metrics.get("input_tokens", 12 * answers))
    written = int(job.script.metrics.get("output_tokens", 30 * answers))
    return {
        "input_tokens": read,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": written,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": read + written,
    }


def _response(id: str, model: object, output: object) -> dict[str, object]:
    tools = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    return {"id": id, "object": "response", "status": "completed", "model": model, "output": output, **tools}


def _message(citations: list[dict[str, str]], tokens: tuple[str, ...] = TOKENS) -> dict[str, object]:
    annotations = [{**citation, "start_index": 0, "end_index": 1} for citation in citations]
    content = [{"type": "output_text", "text": "".join(tokens), "annotations": annotations}]
    return {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": content}
