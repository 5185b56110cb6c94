"""How much worse than its route's busiest target another may do. The command's help loads this, so it is light."""

from typing import NamedTuple


class Thresholds(NamedTuple):
    jobs_min: int = 20
    agreement_min: float = 0.95
    failure_gap_max: float = 0.02
    latency_ratio_max: float = 2
    size_ratio_max: float = 2


DEFAULTS = Thresholds()
