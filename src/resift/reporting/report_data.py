"""The queries, rankings and passages of an HTML report, as the JSON that its script reads.

Rankings and passages are stored in gzipped blocks. The page decodes a block when a query that needs it is
expanded, so its load time hardly depends on them.
"""

import base64
import gzip
import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import batched
from typing import Any, NamedTuple

from resift.data.collection import Collection
from resift.data.trec import Qrels, Run, rank_passages
from resift.evaluation.comparison import Comparison

type Spans = Mapping[str, Mapping[str, tuple[int, int]]]
"""For each query and passage id, the character range of the window that scored best."""

TOP_K = 10
_MAX_LOWER_RELEVANT_COUNT = 10
"""Per query, the number of relevant passages that are shown although no run has them in its top k."""
_MAX_EXCERPT_LENGTH = 4000
_CONTEXT_LENGTH = 200
_BLOCK_SIZE = 200


class _Excerpt(NamedTuple):
    passage_id: str
    start: int


def render_report_data(
    comparison: Comparison, runs: Mapping[str, Run], qrels: Qrels, collection: Collection | None, spans: Spans
) -> tuple[str, str]:
    """The `script` element with the list of queries, and those with the blocks."""
    measure = comparison.measures[0]
    query_ids = comparison.queries
    selections = {
        query_id: _select_passages(
            [run.get(query_id, {}) for run in runs.values()], qrels[query_id], comparison.relevance_level
        )
        for query_id in query_ids
    }
    passage_ids = {passage_id for selection in selections.values() for passage_id in selection}
    texts = collection.corpus.find_texts(passage_ids) if collection else {}
    excerpt_indices: dict[_Excerpt, int] = {}

    def describe_passage(query_id: str, passage_id: str, ranks: list[int | None]) -> dict[str, Any]:
        passage: dict[str, Any] = {"id": passage_id, "grade": qrels[query_id].get(passage_id), "ranks": ranks}
        if passage_id in texts:
            length = len(texts[passage_id])
            span = spans.get(query_id, {}).get(passage_id)
            start = max(0, span[0] - _CONTEXT_LENGTH) if span and length > _MAX_EXCERPT_LENGTH else 0
            passage["excerpt"] = excerpt_indices.setdefault(_Excerpt(passage_id, start), len(excerpt_indices))
            # A window that covers the whole passage says nothing about it.
            if span and (texts[passage_id][: span[0]].strip() or texts[passage_id][span[1] :].strip()):
                passage["window"] = [int(span[0]) - start, int(span[1]) - start]
        return passage

    rankings = [
        [describe_passage(query_id, *item) for item in selections[query_id].items()] for query_id in query_ids
    ]
    excerpts = (
        {
            "text": texts[passage_id][start : start + _MAX_EXCERPT_LENGTH],
            "startsLate": start > 0,
            "endsEarly": start + _MAX_EXCERPT_LENGTH < len(texts[passage_id]),
        }
        for passage_id, start in excerpt_indices
    )
    index = {
        "measure": measure,
        "relevanceLevel": comparison.relevance_level,
        "topK": TOP_K,
        "blockSize": _BLOCK_SIZE,
        "runs": list(runs),
        "queries": [
            {
                "id": query_id,
                "text": collection.queries.get(query_id, "") if collection else "",
                "values": [
                    round(comparison.evaluations[name].per_query[measure][query_id], 12) for name in runs
                ],
            }
            for query_id in query_ids
        ],
    }
    # Without "<", the JSON cannot end its element.
    index_json = _encode_json(index).replace("<", "\\u003c")
    blocks = [*_render_blocks("rankings", rankings), *_render_blocks("excerpts", excerpts)]
    return f'<script id="index" type="application/json">{index_json}</script>', "\n".join(blocks)


def _select_passages(
    hit_lists: list[dict[str, float]], grades: dict[str, int], relevance_level: int
) -> dict[str, list[int | None]]:
    """The rank in each run of every run's top k, and then of the most relevant other passages."""
    rankings = [rank_passages(hits) for hits in hit_lists]
    rank_maps = [dict(zip(ranking, range(1, len(ranking) + 1), strict=True)) for ranking in rankings]
    top_ids = dict.fromkeys(passage_id for ranking in rankings for passage_id in ranking[:TOP_K])

    def get_priority(passage_id: str) -> tuple[bool, int, int]:
        ranks = [rank_map[passage_id] for rank_map in rank_maps if passage_id in rank_map]
        return not ranks, -grades[passage_id], min(ranks, default=0)

    lower_ids = sorted(
        (key for key, grade in grades.items() if grade >= relevance_level and key not in top_ids),
        key=get_priority,
    )
    return {
        passage_id: [rank_map.get(passage_id) for rank_map in rank_maps]
        for passage_id in (*top_ids, *lower_ids[:_MAX_LOWER_RELEVANT_COUNT])
    }


def _encode_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def _render_blocks(kind: str, items: Iterable[object]) -> Iterator[str]:
    for index, block in enumerate(batched(items, _BLOCK_SIZE, strict=False)):
        encoded = base64.b64encode(gzip.compress(_encode_json(block).encode(), compresslevel=6)).decode()
        yield f'<script id="{kind}-{index}" type="application/gzip">{encoded}</script>'
