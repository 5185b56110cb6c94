import io
import random

from hypothesis import strategies as st
from PIL import Image

from jobrelay.settings import Settings

JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=5), inner, max_size=4),
    max_leaves=12,
)


def settings_with(provider=None, **sections):
    """Settings for code that reaches no server."""
    return Settings.model_validate(
        {
            "secret_key": "a key for tests, and for nothing else",
            "database": {"url": "postgresql://nowhere"},
            "kafka": {"bootstrap_servers": "127.0.0.1:1"},
            "storage": {"url": "file:///nowhere"},
            "providers": {"replicate": {"kind": "replicate", "api_key": "r8_test", **(provider or {})}},
            **sections,
        }
    )


def image(kind, side=64):
    buffer = io.BytesIO()
    Image.frombytes("RGB", (side, side), random.Random(side).randbytes(side * side * 3)).save(
        buffer, kind, lossless=True
    )
    return buffer.getvalue()
