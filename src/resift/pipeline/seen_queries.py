"""Which of a collection's queries a model has seen in training."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from resift.data.collection import Collection
from resift.data.splits import canonicalize_split
from resift.data.trec import Qrels
from resift.engines.info import ModelInfo
from resift.models.checkpoint import TRAINING_RECORD_FILE
from resift.models.hub import open_checkpoint
from resift.models.training_queries import hash_query, read_training_queries
from resift.progress import log
from resift.ranking.tuned import read_tuned_settings


def find_seen_queries(
    info: ModelInfo, collection: Collection, *, include_validation: bool = True
) -> list[str]:
    """The ids of the queries that trained the model and, by default, of those that validated or tuned it."""
    directory = open_checkpoint(info.model, info.revision).directory
    seen_ids = set(_find_training_queries(directory, collection, include_validation))
    if include_validation and (tuned := read_tuned_settings(directory)):
        seen_ids.update(
            key for key, text in collection.queries.items() if hash_query(text) in tuned.query_hashes
        )
    return [query_id for query_id in collection.queries if query_id in seen_ids]


def exclude_seen_judgments(qrels: Qrels, seen_queries: Iterable[str]) -> Qrels:
    if seen_ids := qrels.keys() & seen_queries:
        log.warning(
            "%d of %d judged queries are not measured: the model was trained or validated on them.",
            len(seen_ids),
            len(qrels),
        )
    return {query_id: grades for query_id, grades in qrels.items() if query_id not in seen_ids}


def _find_training_queries(directory: Path, collection: Collection, include_validation: bool) -> list[str]:
    if training_queries := read_training_queries(directory):
        is_seen = training_queries.__contains__ if include_validation else training_queries.was_trained_on
        return [query_id for query_id, text in collection.queries.items() if is_seen(text)]
    return (
        list(collection.queries)
        if _record_names_collection(directory / TRAINING_RECORD_FILE, collection)
        else []
    )


def _record_names_collection(record_path: Path, collection: Collection) -> bool:
    """Whether a training record names this collection and split. Models of 0.1.0 have no query hashes."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        record = json.loads(record_path.read_bytes())
        trained_on = (record["data"], canonicalize_split(record["split"]))
        return bool(record["kept"] == "trained" and trained_on == (collection.name, collection.split))
    return False
