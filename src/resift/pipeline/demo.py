"""`resift demo`: BM25, then re-ranking, on a small bundled collection."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from resift.data.collection import Collection
from resift.data.loading import load
from resift.data.trec import Run, rank_passages
from resift.models.options import ModelOptions
from resift.pipeline.reranking import run
from resift.pipeline.results import RunResult
from resift.pipeline.stages import FIRST_STAGE
from resift.reporting.tables import Cell, Table

COLLECTION = Path(__file__).parent / "demo_collection"

_CAVEAT = "The collection is an illustration with model-labelled judgments, not a benchmark."
_EXAMPLE_COUNT = 2
_PRINTED_RANK_COUNT = 3


@dataclass(frozen=True)
class JudgedPassage:
    """The fields are JSON keys. `answers` is whether the passage is relevant."""

    id: str
    text: str
    answers: bool


@dataclass(frozen=True)
class Example:
    """A query's ranking before and after re-ranking. The fields are JSON keys."""

    query: str
    before: list[JudgedPassage]
    after: list[JudgedPassage]

    def __str__(self) -> str:
        rows: list[list[Cell]] = [
            [stage if rank == 1 else None, rank, "yes" if passage.answers else None, passage.text]
            for stage, passages in (("BM25", self.before), ("Re-ranked", self.after))
            for rank, passage in enumerate(passages[:_PRINTED_RANK_COUNT], 1)
        ]
        return (
            f"Query: {self.query}\n{Table(['Stage', 'Rank', 'Relevant', 'Passage'], rows).render_wrapped()}"
        )


class DemoResult(NamedTuple):
    examples: list[Example]
    result: RunResult

    def to_dict(self) -> dict[str, Any]:
        return self.result.to_dict() | {"examples": list(map(asdict, self.examples)), "note": _CAVEAT}

    def __str__(self) -> str:
        parts = [*map(str, self.examples), "These two queries improved the most."]
        if comparison := self.result.comparison:
            rows: list[list[Cell]] = [
                [stage.replace(FIRST_STAGE, "BM25"), *means.values()]
                for stage, means in comparison.means.items()
            ]
            parts.append(
                Table([f"{len(comparison.queries)} queries", *comparison.measures], rows, _CAVEAT).render()
            )
        return "\n\n".join([*parts, "On your own data: resift run DATA -o out.trec"])


def run_demo(model: ModelOptions) -> DemoResult:
    """The examples are the queries whose reciprocal rank improves the most."""
    collection = load(COLLECTION)
    result = run(collection, model=model, measures=("nDCG@10", "RR@10", "P@1"))
    examples = [
        Example(text, *(_list_passages(collection, stage, key) for stage in (result.first_stage, result.run)))
        for key, text in collection.queries.items()
    ]
    examples.sort(key=lambda item: _get_reciprocal_rank(item.before) - _get_reciprocal_rank(item.after))
    return DemoResult(examples[:_EXAMPLE_COUNT], result)


def _list_passages(collection: Collection, stage: Run, query_id: str) -> list[JudgedPassage]:
    return [
        JudgedPassage(key, text, collection.qrels[query_id].get(key, 0) >= collection.relevance_level)
        for key, text in collection.passages(rank_passages(stage[query_id])).items()
    ]


def _get_reciprocal_rank(passages: list[JudgedPassage]) -> float:
    return next((1 / rank for rank, passage in enumerate(passages, 1) if passage.answers), 0)
