"""The README and the guides, as their readers' tools parse them."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parent.parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


class Block(NamedTuple):
    name: str  # page#heading, with /2 after the second block under one heading
    language: str
    text: str


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def _anchor(heading):
    """As GitHub makes it."""
    words = "".join(child.content for child in heading.children)
    return re.sub(r"[^\w\- ]", "", words.lower()).replace(" ", "-")


def anchors(page):
    parsed = tokens(page)
    return {_anchor(parsed[at + 1]) for at, token in enumerate(parsed) if token.type == "heading_open"}


def links(page):
    inline = [child for token in tokens(page) for child in token.children or ()]
    return [target for child in inline if (target := child.attrGet("href") or child.attrGet("src"))]


def blocks(*languages):
    found = []
    for page in PAGES:
        parsed, heading, seen = tokens(page), "", Counter()
        for at, token in enumerate(parsed):
            if token.type == "heading_open":
                heading = _anchor(parsed[at + 1])
            elif token.type == "fence" and token.info in languages:
                seen[heading] += 1
                number = f"/{seen[heading]}" if seen[heading] > 1 else ""
                found.append(Block(f"{page.stem}#{heading}{number}", token.info, token.content))
    return found
