"""`resift rerank`."""

import json
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from resift.cli import flags
from resift.models.options import ModelOptions
lazy from resift.data.passages import read_passages, read_scored_passages
lazy from resift.hits import Hit, warn_truncated
lazy from resift.ranking.request import RankingRequest
lazy from resift.ranking.settings import RankingSettings
lazy from resift.ranking.tuned import read_tuned_settings
lazy from resift.reporting.tables import Cell, Table
lazy from resift.reranker import Reranker

_MAX_EXCERPT_LENGTH = 300
"""Maximum number of characters per passage in the table."""

EXAMPLES = [
    'resift rerank "how long to steep green tea" passages.txt -k 3',
    'resift rerank "how long to steep green tea" - --json < passages.jsonl',
]


@flags.with_model
def rerank(
    query: str,
    file: Annotated[str, Argument(help="Passages: one per line, JSON Lines, CSV or TSV. Or - for stdin.")],
    top_k: Annotated[
        int | None, Option("--top-k", "-k", min=0, help="Maximum number of passages to show.")
    ] = None,
    min_score: flags.MinScore = None,
    depth: flags.Depth = None,
    fuse_weight: flags.FuseWeight = None,
    cascade: flags.Cascade = None,
    columns: flags.Columns = None,
    encoding: flags.Encoding = None,
    as_json: flags.Json = False,
    *,
    model: ModelOptions,
) -> None:
    """Rank the passages in a file for one query."""
    tuned = read_tuned_settings(model.model)
    settings = (tuned.get_ranking(model) if tuned else RankingSettings()).override(
        top_k=top_k, depth=depth, fuse_weight=fuse_weight, cascade=cascade, min_score=min_score
    )
    column_names = flags.parse_columns(columns)
    if settings.uses_first_stage:
        rows, first_stage_scores = read_scored_passages(file, columns=column_names, encoding=encoding)
    else:
        rows, first_stage_scores = read_passages(file, columns=column_names, encoding=encoding), None
    request = RankingRequest([text for _, text in rows], settings, first_stage_scores)
    [scores] = Reranker.from_model(model).score_queries(
        [(query, request.texts_to_score)], settings.top_k, settings.cascade, progress=True
    )
    warn_truncated(int(scores.truncated.sum()))
    hits = request.make_hits(scores)
    if as_json:
        print(json.dumps([{"id": rows[hit.index][0], **asdict(hit)} for hit in hits], indent=2))
    else:
        cells: list[list[Cell]] = [
            [rank, *_format_scores(hit), rows[hit.index][0], _make_excerpt(hit)]
            for rank, hit in enumerate(hits, 1)
        ]
        print(Table(["Rank", "Score", "Logit", "ID", "Passage"], cells, labels=0).render_wrapped())


def _format_scores(hit: Hit) -> list[Cell]:
    return [hit.score, f"{hit.logit:.2f}"] if hit.scored else [None, None]


def _make_excerpt(hit: Hit) -> str:
    """The start of the best window, on one line."""
    start = hit.span[0]
    end = min(hit.span[1] if hit.scored else len(hit.text), start + _MAX_EXCERPT_LENGTH)
    return "…" * (start > 0) + " ".join(hit.text[start:end].split()) + "…" * (end < len(hit.text))
