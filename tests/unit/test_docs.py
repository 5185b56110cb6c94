"""The pages agree with each other and with the code."""

import re
import tomllib
from typing import get_args
from urllib.parse import unquote, urlsplit

from pydantic import BaseModel

from jobrelay.settings import Settings
from jobrelay.settings.loading import load_settings
from jobrelay.settings.root import ACCOUNT_SHAPES
from tests.support.pages import PAGES, ROOT, anchors, blocks, links

SERVERS = {
    "JOBRELAY_SECRET_KEY": "a key for tests, and for nothing else",
    "JOBRELAY_DATABASE__URL": "postgresql://nowhere",
    "JOBRELAY_KAFKA__BOOTSTRAP_SERVERS": "127.0.0.1:1",
    "JOBRELAY_KAFKA__PASSWORD": "as the guide says, from a variable",
    "JOBRELAY_KAFKA__USERNAME": "jobrelay",
    "JOBRELAY_STORAGE__URL": "file:///nowhere",
}
CONTINUES = {"routes#shadows": "routes#routes-fallbacks-and-shadows"}


def test_every_relative_link_and_anchor_resolves():
    known, broken, count = {page: anchors(page) for page in PAGES}, [], 0
    for page in PAGES:
        for link in map(urlsplit, links(page)):
            if not link.scheme:
                count += 1
                target = (page.parent / unquote(link.path)).resolve() if link.path else page
                if not target.exists() or (link.fragment and link.fragment not in known.get(target, ())):
                    broken.append(f"{page.name}: {link.geturl()}")
    assert count and broken == []


def names_in(shape):
    if isinstance(shape, type) and issubclass(shape, BaseModel):
        return {name for own, field in shape.model_fields.items() for name in (own, *names_in(field.annotation))}
    return {name for part in get_args(shape) for name in names_in(part)}


def test_every_setting_is_documented():
    text = "\n".join(page.read_text() for page in PAGES)
    in_code_font = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", text))))
    in_code_font |= set(re.findall(r"\w+", " ".join(block.text for block in blocks("toml"))))
    assert {name for shape in (Settings, *ACCOUNT_SHAPES.values()) for name in names_in(shape)} - in_code_font == set()


def test_every_documented_setting_exists():
    for section in (ROOT / "docs/settings.md").read_text().split("\n## ")[1:]:
        named = re.match(r"`\[(\w+)", section)
        shape = Settings.model_fields[named[1]].annotation if named else Settings
        first_cells = " ".join(re.findall(r"^\| (`[^|]+)\|", section, re.MULTILINE))
        assert set(re.findall(r"`(\w+)`", first_cells)) <= names_in(shape)

    text = "\n".join(page.read_text() for page in PAGES)
    mentioned = re.findall(r"`(server|database|kafka|storage|limits|timing|retention|telemetry|facade)\.(\w+)`", text)
    mentioned += [(one.lower(), two.lower()) for one, two in re.findall(r"JOBRELAY_([A-Z]+)__([A-Z_]+)", text)]
    unknown = {
        f"{section}.{name}"
        for section, name in mentioned
        if section not in ("providers", "routes", "tenants")
        and name.partition("__")[0] not in names_in(Settings.model_fields[section].annotation)
    }
    assert mentioned and unknown <= {"retention.ms", "retention.bytes", "server.log"}  # Kafka's own names.


def test_every_toml_block_loads_as_settings(tmp_path, monkeypatch):
    monkeypatch.setattr("jobrelay.settings.loading.plugin_kinds", lambda: {"acme": "as if it were installed"})
    texts = {block.name: block.text for block in blocks("toml")}
    for name, text in texts.items():
        if "project" not in tomllib.loads(text):  # A plugin's pyproject.toml.
            path = tmp_path / name.replace("/", "-")
            path.write_text((texts[CONTINUES[name]] if name in CONTINUES else "") + text)
            assert load_settings(path, SERVERS).model_fields_set >= set(tomllib.loads(text)), name
