import importlib
import re
from functools import reduce
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "jobrelay"


def text_of(page):
    return (ROOT / "docs" / page).read_text()


@pytest.mark.parametrize("page", ["architecture.md", "glossary.md"])
def test_every_file_and_function_that_the_page_names_exists(page):
    named = re.findall(r"`([a-z_/]+(?:/|\.py))(?::([\w.]+))?`", text_of(page))
    assert len(named) >= 10
    for path, name in named:
        assert (PACKAGE / path).exists(), path
        if name:
            module = importlib.import_module("jobrelay." + path.removesuffix(".py").replace("/", "."))
            assert reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module), f"{path}:{name}"


def test_every_folder_is_described():
    folders = {f"{file.parent.name}/" for file in PACKAGE.glob("*/__init__.py")}
    table = text_of("architecture.md").partition("## Folders")[2].partition("\n## ")[0]
    assert set(re.findall(r"`(\w+/)`", table)) == folders


def test_every_commit_that_can_start_a_provider_call_is_listed():
    files = {str(file.relative_to(PACKAGE)): file.read_text() for file in PACKAGE.rglob("*.py")}
    in_source = [name for name, text in files.items() for _ in re.findall(r"\.batch\(.*hand_over=", text)]
    listed = re.findall(r"^\| `([\w/]+\.py):", text_of("architecture.md"), re.MULTILINE)
    assert sorted(listed) == sorted(in_source)
