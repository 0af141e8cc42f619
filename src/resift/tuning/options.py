"""The options of `tune` that concern neither the data nor the models."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Literal

from resift.errors import ResiftError
from resift.models.options import check_choice

FusionMode = Literal["scores", "ranks", "none"]


@dataclass(frozen=True, kw_only=True)
class TuningOptions:
    """Validated on construction. `tune` documents each field."""

    budget_ms: float | None = None
    max_depth: int = 100
    measure: str = "nDCG@10"
    top_k: int = 10
    fusion: FusionMode = "scores"
    cascade: bool = True
    min_recall: float = 0.95

    def __post_init__(self) -> None:
        budget = self.budget_ms
        if budget is not None and not (isinstance(budget, Real) and 0 < budget < math.inf):
            raise ResiftError(f"budget_ms={budget!r} must be a positive number of milliseconds.")
        for name, count in (("max_depth", self.max_depth), ("top_k", self.top_k)):
            if not isinstance(count, int) or count < 1:
                raise ResiftError(f"{name}={count!r} must be an integer of at least 1.")
        if not isinstance(self.measure, str):
            raise ResiftError(f"measure={self.measure!r} must be the name of one measure, such as nDCG@10.")
        check_choice("fusion", self.fusion, FusionMode)
        if not (isinstance(self.min_recall, Real) and 0 < self.min_recall <= 1):
            raise ResiftError(f"min_recall={self.min_recall!r} must be a fraction above 0, and at most 1.")
