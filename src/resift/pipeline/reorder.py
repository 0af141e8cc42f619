"""New orders for a first stage's candidates. Each changes the top `depth` and keeps the rest below."""

from collections.abc import Mapping
from functools import partial
from math import floor

import numpy as np

from resift.data.trec import Qrels, Run, RunView, rank_passages
from resift.hashing import stable_hash
from resift.hits import Hit
from resift.ranking.fusion import fuse_scores, make_rank_scores
from resift.ranking.request import RankingRequest
from resift.ranking.settings import FusionInput, RankingSettings
from resift.scorer import PairScores


def rerank_run(first_stage: RunView, logits: Run, depth: int, fuse_weight: float = 0.0) -> Run:
    """Score by logit or, with a weight w, by (1 - w) z(logit) + w z(first-stage score).

    z standardizes a query's top `depth`, so the first stage's scale does not matter. A candidate with no
    logit ranks below the scored ones, like those beyond `depth`.
    """
    run = {}
    for query_id, hits in first_stage.items():
        ranking = rank_passages(hits)
        head = {key: logits[query_id][key] for key in ranking[:depth] if key in logits[query_id]}
        if fuse_weight and head:
            fused = fuse_scores(list(head.values()), [hits[key] for key in head], fuse_weight)
            head = dict(zip(head, fused.tolist(), strict=True))
        run[query_id] = _append_tail(head, [key for key in ranking if key not in head])
    return run


def get_fusion_input(first_stage: RunView, fuse_by: FusionInput) -> RunView:
    """The first stage in the same order, with the scores that fusion uses."""
    if fuse_by == "scores":
        return first_stage
    return {
        query_id: dict(zip(rank_passages(hits), make_rank_scores(len(hits)), strict=True))
        for query_id, hits in first_stage.items()
    }


def select_hits(
    first_stage_scores: Mapping[str, float], logits: Mapping[str, float], settings: RankingSettings
) -> list[Hit]:
    """What `Reranker.rerank` returns for one query with these logits. Each `text` is a passage id."""
    ranking = rank_passages(first_stage_scores)
    request = RankingRequest(ranking, settings, [first_stage_scores[key] for key in ranking])
    scores = PairScores.make_unscored(np.zeros(len(request.texts_to_score), np.bool_))
    scores.logits[:] = [logits.get(key, np.nan) for key in request.texts_to_score]
    scores.is_scored[:] = ~np.isnan(scores.logits)
    return request.make_hits(scores)


def filter_run(run: Run, first_stage: RunView, logits: Run, settings: RankingSettings) -> Run:
    """`run` with only the candidates that `Reranker.rerank` returns under `settings.min_score`."""
    filtered_run = {}
    for query_id, hits in run.items():
        kept_ids = {hit.text for hit in select_hits(first_stage[query_id], logits[query_id], settings)}
        filtered_run[query_id] = {key: score for key, score in hits.items() if key in kept_ids}
    return filtered_run


def compute_ceiling(first_stage: RunView, qrels: Qrels, depth: int) -> Run:
    """The ideal order of each query's top `depth`."""
    grades: Run = {
        query_id: {key: qrels.get(query_id, {}).get(key, 0.0) for key in hits}
        for query_id, hits in first_stage.items()
    }
    return rerank_run(first_stage, grades, depth)


def shuffle_run(run: RunView) -> Run:
    """A deterministic pseudorandom order. Ties would be ordered by id, which may correlate with labels."""
    return {key: _append_tail({}, sorted(hits, key=partial(stable_hash, key))) for key, hits in run.items()}


def _append_tail(head: Mapping[str, float], tail: list[str]) -> dict[str, float]:
    """`head` in rank order, then the ids of `tail` with descending scores below it."""
    min_score = float(floor(min(head.values(), default=0)))
    tail_scores = {key: min_score - offset for offset, key in enumerate(tail, 1)}
    return {key: head[key] for key in rank_passages(head)} | tail_scores
