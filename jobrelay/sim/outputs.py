"""The shapes in which models return their results."""

from collections.abc import Callable

import msgspec

from jobrelay.sim.files import as_base64, as_data_uri
from jobrelay.sim.job import Job

TOKENS = ("A", " simulated", " answer", ".", "")


def build_output(job: Job, status: str, url_of: Callable[[int], str]) -> object:
    script = job.script
    if not job.has_output(status):
        if script.tokens:
            return script.tokens[: job.steps] or None
        return TOKENS[:2] if status == "processing" and script.shape == "tokens" else None
    if script.output is not msgspec.UNSET:
        return script.output
    if script.tokens:
        return script.tokens
    files = job.files(status)
    urls = [url_of(index) for index in range(len(files))]
    match script.shape:
        case "list" | None:
            return urls
        case "file" | "raw":
            return urls[0]
        case "object":
            return {f"image_{index}": url for index, url in enumerate(urls)}
        case "nested":
            return [{"image": url, "caption": f"Image {index}"} for index, url in enumerate(urls)]
        case "data_uri":
            return [as_data_uri(file) for file in files]
        case "base64":
            return [as_base64(file) for file in files]
        case "text":
            return "".join(TOKENS)
        case "tokens":
            return TOKENS
        case "none":
            return None
