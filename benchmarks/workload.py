"""The inputs of the scoring benchmarks: real queries, each with its first-stage candidates."""

import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

import resift
from resift.data.trec import rank_passages

DATA_DIRECTORY = Path(os.environ.get("RESIFT_BENCHMARK_DATA") or Path(__file__).parents[2] / "shared/data")
"""It has a subdirectory per collection. `DATA_DIRECTORY / path` leaves an absolute path unchanged."""


class Request(NamedTuple):
    query: str
    passages: list[str]


@cache
def load_collection(data: str) -> resift.Collection:
    """`data` is a path, or the name of a collection in DATA_DIRECTORY."""
    return resift.load(data if Path(data).exists() else DATA_DIRECTORY / data)


@cache
def load_candidate_ids(data: str, depth: int) -> dict[str, list[str]]:
    """The ranked passage ids per query id: the collection's own candidates, or else BM25's."""
    collection = load_collection(data)
    run = collection.candidates or resift.retrieve(collection, depth)
    return {
        query_id: rank_passages(run[query_id])[:depth] for query_id in collection.queries if run.get(query_id)
    }


@cache
def load_requests(data: str, depth: int) -> dict[str, Request]:
    """A request per query id."""
    collection = load_collection(data)
    candidate_ids = load_candidate_ids(data, depth)
    texts = collection.passages({passage_id for ids in candidate_ids.values() for passage_id in ids})
    return {
        query_id: Request(collection.queries[query_id], [texts[passage_id] for passage_id in passage_ids])
        for query_id, passage_ids in candidate_ids.items()
    }


def select_evenly[T](items: Iterable[T], count: int | None) -> list[T]:
    """`count` evenly spaced items. All of them if `count` is None or exceeds their number."""
    items = list(items)
    count = min(count or len(items), len(items))
    return [items[index * len(items) // count] for index in range(count)]


def compute_ndcg(data: str, depth: int, logits: dict[str, np.ndarray]) -> float:
    """nDCG@10. `logits` scores a prefix of each query's candidates, with -inf for those stopped early."""
    collection = load_collection(data)
    candidate_ids = load_candidate_ids(data, depth)
    run = {
        query_id: dict(zip(candidate_ids[query_id], np.nan_to_num(row, neginf=-1e9).tolist(), strict=False))
        for query_id, row in logits.items()
    }
    qrels = {query_id: collection.qrels[query_id] for query_id in run if query_id in collection.qrels}
    return resift.evaluate(qrels, run, "nDCG@10", relevance_level=collection.relevance_level).means["nDCG@10"]


def compute_logit_errors(
    logits: dict[str, np.ndarray], reference: dict[str, np.ndarray]
) -> tuple[float, float]:
    """The mean absolute error of `logits`, and its ratio to the standard deviation of all of `reference`."""
    error = np.abs(np.concatenate([row - reference[key] for key, row in logits.items()])).mean()
    return float(error), float(error / np.concatenate(list(reference.values())).std())


def compute_top10_overlap(logits: dict[str, np.ndarray], reference: dict[str, np.ndarray]) -> float:
    """The mean fraction of each query's top 10 by `reference` that is also in its top 10 by `logits`."""

    def find_top10(row: np.ndarray) -> np.ndarray:
        return np.argsort(-row, kind="stable")[:10]

    overlaps = [np.isin(find_top10(reference[key]), find_top10(row)).mean() for key, row in logits.items()]
    return float(np.mean(overlaps))
