"""The shapes in which models return their results."""

import base64
from collections.abc import Callable

import msgspec

from jobrelay.sim.png import Png
from jobrelay.sim.script import Script

TOKENS = ("A", " simulated", " answer", ".", "")


def build_output(script: Script, files: list[Png], url_of: Callable[[int], str]) -> object:
    if script.output is not msgspec.UNSET:
        return script.output
    urls = [url_of(index) for index in range(len(files))]
    match script.shape:
        case "list" | None:
            return urls
        case "file":
            return urls[0]
        case "object":
            return {f"image_{index}": url for index, url in enumerate(urls)}
        case "nested":
            return [{"image": url, "caption": f"Image {index}"} for index, url in enumerate(urls)]
        case "data_uri":
            return [f"data:image/png;base64,{base64.b64encode(file.read()).decode()}" for file in files]
        case "text":
            return "".join(TOKENS)
        case "tokens":
            return TOKENS
        case "none":
            return None
