"""An input that a provider has altered is still ours. Taking it for a stranger's would pay twice."""

import msgspec
import pytest

from jobrelay.adapters.types import Record
from jobrelay.schemas.observation import Observation
from jobrelay.workers.matching import has_other_input

LONG = "a fox in the snow, " * 20


@pytest.mark.parametrize(
    ("sent", "echoed", "is_other"),
    [
        ("a fox", "a fox", False),
        ("a  fox\r\n", "a fox", False),
        (LONG, LONG[:120], False),
        (LONG, "a fox in...", False),
        ("data:image/png;base64,AAAA", "https://files.example/1.png", False),
        ("https://app.example/a.png", "https://files.example/1.png", False),
        ("hunter2", "**********", False),
        ("hunter2", "", False),
        ("hf_0123456789abcdefghij", "hidden", False),
        (-1, 4711, False),
        ("7", 7, False),
        ("picture 12", "picture 1", True),
        (LONG + "at dawn", LONG + "at dusk", True),
        (7, 8, True),
    ],
)
def test_only_a_plainly_different_value_makes_another_input(sent, echoed, is_other):
    echo = msgspec.Raw(msgspec.json.encode({"value": echoed, "added": 1}))
    record = Record(Observation("p1", "starting"), b"", None, echo)
    assert has_other_input(record, msgspec.json.encode({"value": sent, "dropped": 1}).decode()) is is_other
