"""A model for a real Cog server. It runs in Cog's own environment."""

import tempfile
import time
from collections.abc import Iterator

from cog import BasePredictor, Path


class Predictor(BasePredictor):
    def predict(self, words: str, as_files: bool = False, wait_for: str = "") -> Iterator[object]:
        """Yields each word. With `wait_for`, it stays before its last one until that file exists."""
        *first, last = words.split()
        for word in first:
            yield made_of(word, as_files)
        while wait_for and not Path(wait_for).exists():
            print("waiting", flush=True)
            time.sleep(0.1)
        if last == "fail":
            raise ValueError("asked to fail")
        yield made_of(last, as_files)


def made_of(word, as_file):
    if not as_file:
        return word
    path = Path(tempfile.mkdtemp()) / "word.txt"
    path.write_text(word)
    return path
