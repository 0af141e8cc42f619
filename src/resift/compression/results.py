"""The result of `compress`: sizes, speed, agreement and quality."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple

from resift.compression.options import CompressionOptions
from resift.compression.structure import LayerSize, Plan
from resift.data.trec import Run, rank_passages
from resift.evaluation.comparison import Comparison
from resift.reporting.comparison import render_comparison
from resift.reporting.tables import Cell, Format, Table, escape_control_characters
from resift.sampling.summary import TrainingSet
from resift.training.export import StartModel
from resift.training.model_card import write_training_record
from resift.training.results import FineTuneResult
from resift.training.score_scale import ScoreShift
from resift.version import __version__

VERSION = 1

_CARD = """---
pipeline_tag: text-ranking
tags: [cross-encoder, reranker, resift]
---

# Re-ranker compressed with resift

```python
from resift import Reranker

hits = Reranker("path/to/this/directory").rerank("a query", ["a passage", "another"])
```

transformers and sentence-transformers also load this directory, and give the same logit for a pair that fits
max_length. Removed heads and feed-forward units are stored as zeros, which only resift skips.

{settings}

{outcome}
"""


class Agreement(NamedTuple):
    """The fraction of the original's top k that is in the compressed model's top k, averaged over queries."""

    top_1: float
    top_10: float


def compute_agreement(logits: Run, original_logits: Run) -> Agreement:
    rankings = [
        (rank_passages(original_logits[key]), rank_passages(scores)) for key, scores in logits.items()
    ]
    return Agreement(
        *(
            fmean(len({*expected[:k]} & {*actual[:k]}) / len(expected[:k]) for expected, actual in rankings)
            for k in (1, 10)
        )
    )


@dataclass(frozen=True)
class CompressResult:
    output: Path
    data: str
    split: str
    start: StartModel
    options: CompressionOptions
    original_sizes: Sequence[LayerSize] = field(repr=False)
    plan: Plan
    speedup: float
    """Measured on the validation pairs, on one thread of this CPU, with tokenization."""
    agreement: Agreement
    kept: Literal["pruned", "distilled"]
    """Which model the output holds."""
    validation: str
    """Where the validation queries and their grades came from."""
    comparison: Comparison = field(repr=False)
    """Of `original`, `pruned` and, if there is one, `distilled`."""
    score_shift: ScoreShift = field(repr=False)
    training_set: TrainingSet | None = field(repr=False)
    distillation: FineTuneResult | None = field(repr=False)
    seconds: float

    @property
    def scores(self) -> dict[str, float]:
        return {name: means[self.options.measure] for name, means in self.comparison.means.items()}

    def to_dict(self) -> dict[str, Any]:
        """What `resift compress --json` prints, and what training.json holds."""
        distillation = self.distillation
        return {
            "resift": __version__,
            "version": VERSION,
            "command": "compress",
            "kept": self.kept,
            "data": self.data,
            "split": self.split,
            "start": self.start.to_dict(),
            "options": asdict(self.options),
            "layers": [size._asdict() if size else None for size in self.plan],
            "speedup": self.speedup,
            "agreement": self.agreement._asdict(),
            "validation": {"source": self.validation, **self.comparison.to_dict()},
            "score_shift": self.score_shift.to_dict(),
            "training_set": self.training_set and self.training_set.to_dict(),
            "settings": distillation and distillation.settings,
            "steps": len(distillation.history.losses) if distillation else 0,
            "seconds": self.seconds,
        }

    def render_outcome(self, format: Format = "text") -> str:
        rows: list[list[Cell]] = [
            [layer, *(f"{count:,} of {total:,}" for count, total in zip(size or (0, 0), full, strict=True))]
            for layer, (size, full) in enumerate(zip(self.plan, self.original_sizes, strict=True))
        ]
        notes = [
            f"The output is the {self.kept} model.",
            f"Speed: {self.speedup:.2f} times the original's, for a target of {self.options.speedup:g}.",
            f"Agreement with the original: {self.agreement.top_1:.0%} of the top 1, "
            f"{self.agreement.top_10:.0%} of the top 10.",
        ]
        if self.distillation and self.distillation.history.collapsed:
            notes.append(f"Distillation collapsed. Use a learning_rate below {self.options.learning_rate:g}.")
        notes.append(
            "Confirm the quality on unseen queries: `resift run` with each model, then `resift eval` on both "
            "runs."
        )
        return "\n\n".join(
            [
                Table(["Layer", "Heads", "Feed-forward units"], rows).render(format),
                f"Validation ({self.validation}):",
                render_comparison(self.comparison, format),
                "\n".join(notes),
                str(self.score_shift),
            ]
        )

    def __str__(self) -> str:
        heading = escape_control_characters(f"{self.start.name} on {self.data}")
        return f"{heading}, compressed in {self.seconds:,.0f} s\n\n{self.render_outcome()}"


def write_model_card(result: CompressResult, directory: Path) -> None:
    settings = {"data": result.data, "split": result.split, "start": result.start.name}
    rows: list[list[Cell]] = [
        [name, str(value)] for name, value in (settings | asdict(result.options)).items() if value is not None
    ]
    card = _CARD.format(
        settings=Table(["Setting", "Value"], rows, labels=2).render("markdown"),
        outcome=result.render_outcome("markdown"),
    )
    (directory / "README.md").write_text(card, encoding="utf-8")
    write_training_record(result.to_dict(), directory)
