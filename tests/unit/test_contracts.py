import json
import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import pytest

from jobrelay.schemas.contracts import documents
from tests.support.contracts import FOLDER

RELEASED = sorted((Path(__file__).parents[1] / "fixtures" / "v1").glob("*.schema.json"))


def breaks(old, new, old_root=None, new_root=None, path="$"):
    """How an event that fits `new` could surprise a reader written for `old`. New fields and new words are allowed."""
    old_root, new_root = old_root or old, new_root or new

    def options(schema, root):
        if "$ref" in schema:
            return options(root["$defs"][schema["$ref"].rpartition("/")[2]], root)
        return [it for branch in schema["anyOf"] for it in options(branch, root)] if "anyOf" in schema else [schema]

    def kind(schema):
        return schema.get("type", "string" if "enum" in schema else "any"), schema.get("format")

    before, found = {kind(it): it for it in options(old, old_root)}, []
    if ("any", None) in before:
        return []
    for now in options(new, new_root):
        then = before.get(kind(now))
        if then is None:
            found.append(f"{path} may now be {kind(now)[0]}")
            continue
        found += [f"{path} lost the value {it}" for it in then.get("enum", []) if it not in now.get("enum", [it])]
        found += [
            f"{path}.{it} is now optional" for it in then.get("required", []) if it not in now.get("required", [])
        ]
        if "items" in then:
            found += breaks(then["items"], now["items"], old_root, new_root, f"{path}[]")
        for name, field in then.get("properties", {}).items():
            if name in now["properties"]:
                found += breaks(field, now["properties"][name], old_root, new_root, f"{path}.{name}")
            else:
                found.append(f"{path}.{name} is gone")
    return found


def test_the_documents_in_docs_are_the_generated_ones():
    on_disk = {path.name: json.loads(path.read_text()) for path in FOLDER.iterdir()}
    assert on_disk == json.loads(json.dumps(documents())), "Run `make contracts`."


def test_no_event_breaks_its_released_schema():
    assert len(RELEASED) == 3
    for path in RELEASED:
        assert breaks(json.loads(path.read_text()), documents()[path.name]) == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda types: types["Job"]["properties"].pop("model"), "$.data.model is gone"),
        (lambda types: types["Asset"]["properties"]["size"].update(type="string"), "output_assets[].size may now be"),
        (lambda types: types["Job"]["required"].remove("state"), "$.data.state is now optional"),
        (lambda types: types["Job"]["properties"]["state"]["enum"].remove("failed"), "lost the value failed"),
    ],
)
def test_the_check_sees_a_break(change, message):
    schema = documents()["completions.schema.json"]
    changed = deepcopy(schema)
    change(changed["$defs"])
    assert message in "\n".join(breaks(schema, changed))


def test_the_client_loads_no_server_module():
    code = "import sys, jobrelay.client; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {name.split(".")[1] for name in loaded if name.startswith("jobrelay.")} == {"client", "schemas"}
    assert not {"pydantic", "psycopg", "fastapi", "faust", "aiohttp", "confluent_kafka", "minio"} & set(loaded)
