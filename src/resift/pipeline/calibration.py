"""Fitting the cascade to a collection."""

from dataclasses import replace
from pathlib import Path

from resift.cascade.fitting import QueryRecord, fit_cascade, record_query, select_exits
from resift.cascade.inference import supports_early_exit
from resift.cascade.policy import Cascade
from resift.cascade.store import find_cascade_file, get_artifact, save_cascade
from resift.data.collection import Collection
from resift.data.loading import load
from resift.data.options import ColumnNames, LabelMap
from resift.data.readers.detect import Source
from resift.data.splits import make_query_key
from resift.data.trec import RunSource
from resift.errors import ResiftError
from resift.hashing import stable_hash
from resift.models.options import DEFAULT_MODEL, ModelOptions
from resift.outputs import lock_output
from resift.pipeline.candidates import ScoringTasks, get_first_stage
from resift.progress import log, track_progress
from resift.reranker import Reranker

MIN_QUERY_COUNT = 20
DEFAULT_QUERY_COUNT = 100
DEFAULT_KEEP = 0.95
_MAX_FEATURE_COUNT = 500_000_000
"""The number of float16 features that may be held in memory."""


def calibrate(
    data: Source,
    *,
    model: str | Path | ModelOptions | Reranker = DEFAULT_MODEL,
    keep: float = DEFAULT_KEEP,
    queries: int = DEFAULT_QUERY_COUNT,
    depth: int = 100,
    split: str | None = None,
    candidates: RunSource | None = None,
    language: str | None = None,
    columns: ColumnNames | None = None,
    label_map: LabelMap | None = None,
    encoding: str | None = None,
    overwrite: bool = False,
) -> Cascade:
    """Fit the cascade to the model's own scores for the top `depth` of at most `queries` queries.

    It stops candidates as early as possible while held-out queries retain the fraction `keep` of their top k.
    No labels are used. The split is by default `dev`, else `train`, else `test`, else the only one.
    The cascade is stored with the model. One that is already fitted is replaced only with `overwrite`.
    """
    if not 0.5 <= keep < 1:
        raise ResiftError(
            f"keep={keep!r} must be the fraction of the top k to find: at least 0.5, and less than 1."
        )
    if queries < MIN_QUERY_COUNT or depth < 2:
        raise ResiftError(
            f"queries={queries} and depth={depth} are too few. Use at least {MIN_QUERY_COUNT} and 2."
        )
    collection = load(
        data,
        split=split,
        candidates=candidates,
        language=language,
        columns=columns,
        label_map=label_map,
        encoding=encoding,
        purpose="tune",
    )
    tasks = select_calibration_tasks(collection, queries, depth)
    if len(tasks) < MIN_QUERY_COUNT:
        raise ResiftError(
            f"Only {len(tasks)} {collection.split} queries of {collection.name} have candidates. "
            f"The cascade needs {MIN_QUERY_COUNT} for cross-validation, and 100 are recommended. Add queries."
        )
    reranker = Reranker.from_model(model)
    if not can_stop_early(reranker):
        raise ResiftError(
            f"There is nothing to fit: with {reranker.info.engine} on {reranker.info.device}, "
            f"{reranker.info.model} runs every layer. Stopping early needs --device cpu, a family "
            "that resift runs itself, two layers or more, and no learned merger."
        )
    location = reranker.scorer.model.checkpoint.location
    artifact = get_artifact(reranker.info, location)
    with lock_output(artifact.get_output_path()):
        if not overwrite and (existing_path := find_cascade_file(artifact)):
            raise ResiftError(
                f"{reranker.info.model} already has a cascade for these settings, in {existing_path}. "
                "Add --overwrite, or overwrite=True, to replace it."
            )
        cascade = fit_to_tasks(reranker, tasks, keep, collection.title)
        log.info("The cascade is stored in %s.", save_cascade(cascade, reranker.info, location))
    reranker.cascade = replace(cascade, fingerprint=reranker.info.fingerprint)
    return reranker.cascade


def can_stop_early(reranker: Reranker) -> bool:
    return supports_early_exit(reranker.info) and bool(select_exits(_get_layer_count(reranker)))


def fit_to_tasks(reranker: Reranker, tasks: ScoringTasks, keep: float, title: str) -> Cascade:
    return fit_cascade(_collect_records(reranker, tasks), _get_layer_count(reranker), keep, title)


def _get_layer_count(reranker: Reranker) -> int:
    return reranker.scorer.model.get_architecture().num_layers


def select_calibration_tasks(collection: Collection, query_count: int, depth: int) -> ScoringTasks:
    """At most `query_count` distinct queries that have two candidates or more."""
    # Duplicate texts could fall in two folds. The factor of 2 allows for queries with no candidates.
    ids_by_text = {
        make_query_key(collection.queries[query]): query
        for query in collection.candidates or collection.queries
    }
    collection = collection.select_queries(sorted(ids_by_text.values(), key=stable_hash)[: 2 * query_count])
    usable = [(query, hits) for query, hits in get_first_stage(collection, depth).items() if len(hits) > 1]
    return ScoringTasks(collection, dict(usable[:query_count]), depth)


def _collect_records(reranker: Reranker, tasks: ScoringTasks) -> list[QueryRecord]:
    records = []
    feature_count = 0
    for task in track_progress(tasks, "Scoring"):
        records.append(record_query(reranker.scorer, task.query, list(task.passages.values())))
        feature_count += records[-1].features.size
        if feature_count > _MAX_FEATURE_COUNT and len(records) >= MIN_QUERY_COUNT:
            log.info("Stopping at %d queries, to bound memory.", len(records))
            break
    return records
