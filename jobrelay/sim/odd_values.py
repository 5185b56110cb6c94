"""Values that models put in payloads, and that strict JSON parsers refuse."""

import msgspec

from jobrelay.sim.script import Script

# Python's `json` writes this by default.
NAN = msgspec.Raw(b"NaN")
# These logs have a progress bar that is cut inside a character, and half of a surrogate pair.
CUT_LOGS = msgspec.Raw(b'"50%|\xe2\x96\x88\xe2\x96\\nDone \\ud83d"')


def with_odd_values(body: dict[str, object], script: Script) -> dict[str, object]:
    if script.nan_metric:
        metrics = body.get("metrics")
        body = body | {"metrics": (metrics if isinstance(metrics, dict) else {}) | {"loss": NAN}}
    return body | {"logs": CUT_LOGS} if script.cut_logs else body
