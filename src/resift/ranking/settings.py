"""The settings that turn a query's passages into hits, and how explicit arguments override tuned ones."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal

from resift.errors import ResiftError
from resift.models.options import check_choice

FusionInput = Literal["scores", "ranks"]


@dataclass(frozen=True, kw_only=True)
class RankingSettings:
    """Validated on construction. The defaults are those of a model that is not tuned."""

    depth: int | None = None
    """The number of top first-stage passages that the model scores. None is all, and 0 is no re-ranking."""
    fuse_weight: float = 0.0
    """The weight of the first stage, from 0 to 1."""
    fuse_by: FusionInput = "scores"
    """Whether fusion uses the first stage's scores, or only its order."""
    cascade: bool = False
    top_k: int | None = None
    """The maximum number of hits. A tuned model has one only with a cascade, which finds that many."""
    min_score: float | None = None

    def __post_init__(self) -> None:
        for name in ("top_k", "depth"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Integral) and int(value) >= 0):
                raise ResiftError(f"{name}={value!r} must be a whole number, 0 or more.")
        for name, value in (("min_score", self.min_score), ("fuse_weight", self.fuse_weight)):
            if value is not None and not (isinstance(value, Real) and 0 <= float(value) <= 1):
                raise ResiftError(f"{name}={value!r} must be a number from 0 to 1.")
        check_choice("fuse_by", self.fuse_by, FusionInput)
        if self.cascade and self.fuse_weight:
            raise ResiftError(
                f"fuse_weight={self.fuse_weight} needs every passage's score, but the cascade stops some "
                "early. Remove one of them."
            )
        if self.depth == 0 and self.min_score:
            raise ResiftError(
                f"min_score={self.min_score} would remove every passage, because depth=0 scores none. "
                "Remove min_score, or set depth."
            )

    @property
    def uses_first_stage(self) -> bool:
        """Whether first-stage scores can change the result."""
        return self.depth is not None or bool(self.fuse_weight)

    def override(
        self,
        *,
        top_k: int | None = None,
        depth: int | None = None,
        fuse_weight: float | None = None,
        cascade: bool | None = None,
        min_score: float | None = None,
    ) -> RankingSettings:
        """Apply the arguments that are not None. A setting that conflicts with one of them is turned off."""
        if fuse_weight is None:
            fuse_weight = 0.0 if cascade else self.fuse_weight
        if cascade is None:
            cascade = self.cascade and not fuse_weight
        if min_score is None and depth != 0:
            min_score = self.min_score
        return RankingSettings(
            depth=self.depth if depth is None else depth,
            fuse_weight=fuse_weight,
            fuse_by=self.fuse_by,
            cascade=cascade,
            top_k=self.top_k if top_k is None and cascade else top_k,
            min_score=min_score,
        )

    def __str__(self) -> str:
        if self.depth == 0:
            return "no re-ranking"
        parts = ["all candidates" if self.depth is None else f"depth {self.depth}"]
        if self.fuse_weight:
            parts.append(f"fusion weight {self.fuse_weight:g} on first-stage {self.fuse_by}")
        if self.cascade:
            parts.append(f"cascade for the top {self.top_k}")
        if self.min_score:
            parts.append(f"minimum score {self.min_score:g}")
        return ", ".join(parts)
