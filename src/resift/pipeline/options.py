"""The options of `run` that concern neither the data nor the model."""

from collections.abc import Sequence
from dataclasses import dataclass

from resift.errors import ResiftError
from resift.models.options import check_counts
from resift.ranking.settings import RankingSettings

DEFAULT_DEPTH = 100


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """Validated on construction. `run` documents each field."""

    depth: int | None
    measures: str | Sequence[str]
    sweep_depth: bool
    fuse: bool
    fuse_weight: float | None
    cascade: bool | None
    top_k: int | None
    min_score: float | None
    include_seen: bool
    tuned: RankingSettings | None
    """The model's own settings, if it is tuned."""

    def __post_init__(self) -> None:
        check_counts(self, "depth", "top_k")
        if self.fuse_weight is not None and self.fuse:
            raise ResiftError("--fuse selects the weight that --fuse-weight sets. Pass one of them.")
        if self.fuse_weight is not None and not 0 <= self.fuse_weight <= 1:
            raise ResiftError(
                f"fuse_weight={self.fuse_weight} is the first stage's weight. Use a number from 0 to 1."
            )
        if self.cascade and (self.needs_tuning or self.fuse_weight):
            raise ResiftError("Fusion and --sweep-depth need every candidate's score. Remove --cascade.")
        if not self.ranking.cascade and self.top_k is not None:
            raise ResiftError("--top-k applies only to the cascade. Add --cascade, or use --depth.")

    @property
    def needs_tuning(self) -> bool:
        return self.fuse or self.sweep_depth

    @property
    def ranking(self) -> RankingSettings:
        """The tuned settings under the explicit ones. `fuse` and `sweep_depth` start from the defaults."""
        defaults = (
            self.tuned if self.tuned and not self.needs_tuning else RankingSettings(depth=DEFAULT_DEPTH)
        )
        return defaults.override(
            top_k=self.top_k,
            depth=self.depth,
            fuse_weight=self.fuse_weight,
            cascade=self.cascade,
            min_score=self.min_score,
        )
