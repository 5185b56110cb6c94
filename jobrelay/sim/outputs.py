"""The shapes in which models return their results."""

from collections.abc import Callable

import msgspec

from jobrelay.sim.files import as_base64, as_data_uri
from jobrelay.sim.job import Job

TOKENS = ("A", " simulated", " answer", ".", "")
# Each begins like a data: URI, and none is a file.
DATA_LIKE_TEXTS = (
    "data:image/png;base64, is how an inline image begins.",
    "data:text/plain,hello is the shortest example that I know.",
    "data:image/png;base64,...",
    "data:image/jpeg;base64,<BASE64_DATA>",
    'data: {"done": true}',
)


def linked_tokens(page_url: str) -> tuple[str, ...]:
    return ("See", " ", page_url, " for", " more.")


def build_output(job: Job, status: str, url_of: Callable[[int], str], page_url: str) -> object:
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
        case "cited":
            return {"images": urls, "citations": [page_url], "sources": [{"title": "A cited page", "url": page_url}]}
        case "data_uri":
            return [as_data_uri(file) for file in files]
        case "base64":
            return [as_base64(file) for file in files]
        case "text":
            return "".join(TOKENS)
        case "tokens":
            return TOKENS
        case "linked_tokens":
            return linked_tokens(page_url)
        case "data_like_text":
            return {f"answer_{number}": text for number, text in enumerate(DATA_LIKE_TEXTS)}
        case "none":
            return None
