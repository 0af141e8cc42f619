"""`resift.tune`: select settings on some queries, measure them once on others, and store them."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from resift.data.collection import Collection
from resift.data.loading import load
from resift.data.options import ColumnNames, LabelMap
from resift.data.readers.detect import Source
from resift.data.splits import partition_queries
from resift.data.trec import Run, RunSource
from resift.errors import ResiftError
from resift.evaluation.measures import parse_measures, validate_qrels
from resift.hashing import stable_hash
from resift.models.options import DEFAULT_MODEL, ModelOptions
from resift.models.training_queries import hash_queries
from resift.pipeline.candidates import has_unordered_candidates
from resift.pipeline.output import find_model_directory
from resift.pipeline.report import make_stage_report
from resift.pipeline.scoring import CascadeRequest, score_tasks
from resift.pipeline.seen_queries import exclude_seen_judgments, find_seen_queries
from resift.pipeline.stages import FIRST_STAGE, QuerySet
from resift.pipeline.tuning import plan_tuning
from resift.ranking.settings import RankingSettings
from resift.ranking.tuned import TunedSettings
from resift.reporting.html_report import Report, claim_report, write_report
from resift.reranker import Reranker
from resift.tuning.export import claim_tuned_model, get_model_options, list_model_files, save_tuned_model
from resift.tuning.options import FusionMode, TuningOptions
from resift.tuning.results import TuningResult
from resift.tuning.selection import Trial
from resift.tuning.threshold import JudgedHits
from resift.tuning.trials import TrialRunner

_MAX_TUNING_QUERIES = 500

type ModelSource = str | os.PathLike[str] | ModelOptions | Reranker


def tune(
    data: Source,
    output: str | Path,
    *,
    model: ModelSource | Sequence[ModelSource] = DEFAULT_MODEL,
    budget_ms: float | None = None,
    max_depth: int = TuningOptions.max_depth,
    measure: str = TuningOptions.measure,
    top_k: int = TuningOptions.top_k,
    fusion: FusionMode = TuningOptions.fusion,
    cascade: bool = TuningOptions.cascade,
    min_recall: float = TuningOptions.min_recall,
    report: str | Path | None = None,
    split: str | None = None,
    candidates: RunSource | None = None,
    relevance_level: int | None = None,
    language: str | None = None,
    columns: ColumnNames | None = None,
    label_map: LabelMap | None = None,
    encoding: str | None = None,
    overwrite: bool = False,
) -> TuningResult:
    """Select a model, a depth, a fusion weight, the cascade and a threshold, and write them to `output`.

    `model` is one model or a list. The selection is the fastest setting whose `measure` is within noise of
    the best with a p95 latency under `budget_ms`. It may be no re-ranking. It uses dev queries, or else
    held-out ones, and is then measured on the other queries of `split`.
    `fusion` is what callers can supply of the first stage: its `scores`, its `ranks`, or `none`.
    `top_k` is the number of results that they use. The cascade finds that many, and the threshold keeps
    the fraction `min_recall` of the relevant ones among them.
    `output` is a directory that loads as a model. Until it is written, scores are appended to `output` +
    ".partial", from which the same call resumes. `report` is an HTML file.
    `data` and its options are those of `load`.
    """
    options = TuningOptions(
        budget_ms=budget_ms,
        max_depth=max_depth,
        measure=measure,
        top_k=top_k,
        fusion=fusion,
        cascade=cascade,
        min_recall=min_recall,
    )
    models = _parse_models(model)
    collection = load(
        data,
        split=split,
        candidates=candidates,
        relevance_level=relevance_level,
        language=language,
        columns=columns,
        label_map=label_map,
        encoding=encoding,
    )
    parse_measures(measure, collection.relevance_level)
    if not collection.qrels:
        raise ResiftError(f"Tuning needs judgments, but {collection.title} has none. Add labels.")
    output_path = Path(output).expanduser()
    inputs = (*collection.input_paths, *map(find_model_directory, models))
    with ExitStack() as stack:
        journal = stack.enter_context(claim_tuned_model(output_path, inputs, overwrite))
        if report_path := Path(report).expanduser() if report else None:
            _check_outside(report_path, output_path)
            stack.enter_context(claim_report(report_path, overwrite=overwrite, inputs=(*inputs, journal)))
        rerankers = list(map(Reranker.from_model, models))
        result, tuned, stage_report = _tune_collection(collection, rerankers, options, journal)
        selected = result.selected
        save_tuned_model(rerankers[selected.model_index], tuned, selected.cascade, output_path)
        journal.unlink(missing_ok=True)
        if report_path:
            write_report(report_path, result.complete_report(stage_report))
    return result


def _parse_models(model: ModelSource | Sequence[ModelSource]) -> list[ModelOptions | Reranker]:
    sources = model if isinstance(model, Sequence) and not isinstance(model, str) else [model]
    if not sources:
        raise ResiftError("model is an empty list. Name at least one model.")
    return list(
        dict.fromkeys(
            source if isinstance(source, ModelOptions | Reranker) else ModelOptions(os.fspath(source))
            for source in sources
        )
    )


def _check_outside(report_path: Path, output_path: Path) -> None:
    if report_path.resolve().is_relative_to(output_path.resolve()):
        raise ResiftError(
            f"report={report_path} is inside output={output_path}, which is replaced as a whole. "
            "Name a file outside it."
        )


def _tune_collection(
    collection: Collection, rerankers: list[Reranker], options: TuningOptions, journal: Path
) -> tuple[TuningResult, TunedSettings, Report]:
    tuning_collection, reported_collection, tuning_source = _split_queries(collection, rerankers)
    runner = TrialRunner(tuning_collection, rerankers, options, journal)
    trials, selected = runner.run_trials()
    min_score = _judge_hits(runner.queries, selected.logits, selected.settings, options).select_threshold(
        options.min_recall
    )
    settings = replace(selected.settings, min_score=min_score)

    reranker = rerankers[selected.model_index]
    queries = _score_reported_queries(reported_collection, reranker, selected, options, journal)
    *_, final_run = queries.build_stages(settings).values()
    stages = {FIRST_STAGE: dict(queries.first_stage)} | ({"tuned": dict(final_run)} if queries.depth else {})
    hits = _judge_hits(queries, queries.logits, settings, options)
    result = TuningResult(
        data=collection.name,
        options=options,
        models=_name_models(rerankers),
        trials=trials,
        selected=selected,
        settings=settings,
        tuning_source=tuning_source,
        tuning_queries=list(tuning_collection.queries),
        comparison=queries.compare_stages(stages, reported_collection.qrels, options.measure),
        thresholds=[hits.measure_threshold(value) for value in dict.fromkeys([None, min_score])],
        truncated_count=sum(scores.truncated for scores in queries.scores.values()),
        ordered_by_bm25=has_unordered_candidates(collection),
    )
    tuned = TunedSettings(
        ranking=settings,
        options=get_model_options(reranker),
        fingerprint=reranker.info.fingerprint,
        files=list_model_files(reranker),
        query_hashes=hash_queries(tuning_collection.queries.values()),
        provenance=_describe_provenance(result, reranker),
    )
    return result, tuned, make_stage_report(queries, stages, result.comparison)


def _split_queries(collection: Collection, rerankers: list[Reranker]) -> tuple[Collection, Collection, str]:
    """The queries to tune on, those to report, and the source of the former."""
    models = [reranker.info for reranker in rerankers]
    seen_ids = (query_id for info in models for query_id in find_seen_queries(info, collection))
    qrels = exclude_seen_judgments(validate_qrels(collection.qrels), seen_ids)
    plan = plan_tuning(collection, qrels, models)
    # In hash order, the queries that are timed are a random sample.
    tuning_ids = sorted(validate_qrels(plan.tuning_qrels), key=stable_hash)[:_MAX_TUNING_QUERIES]
    tuning_collection = (plan.dev or collection).select_queries(tuning_ids)
    _, reported = partition_queries(
        collection.select_queries(list(qrels)), tuning_collection.queries.values()
    )
    return tuning_collection, reported, plan.source


def _score_reported_queries(
    collection: Collection, reranker: Reranker, selected: Trial, options: TuningOptions, journal: Path
) -> QuerySet:
    queries = QuerySet(collection, selected.settings.depth)
    cascade_request = CascadeRequest(options.top_k, selected.cascade) if selected.cascade else None
    results = score_tasks(reranker, queries.tasks, journal, None, cascade_request, is_journal_shared=True)
    queries.scores = dict(zip(queries.first_stage, results, strict=True))
    return queries


def _judge_hits(
    queries: QuerySet, logits: Run, settings: RankingSettings, options: TuningOptions
) -> JudgedHits:
    collection = queries.collection
    settings = replace(settings, top_k=options.top_k)
    return JudgedHits(
        dict(queries.first_stage), logits, collection.qrels, collection.relevance_level, settings
    )


def _name_models(rerankers: list[Reranker]) -> list[str]:
    """A model that is given twice, with different options, gets its position as a suffix."""
    names = [reranker.info.model for reranker in rerankers]
    return [name if names.count(name) == 1 else f"{name} #{number}" for number, name in enumerate(names, 1)]


def _describe_provenance(result: TuningResult, reranker: Reranker) -> dict[str, object]:
    info = reranker.info
    return {
        "model": info.model,
        "revision": info.revision,
        "data": result.data,
        "measure": result.options.measure,
        "budget_ms": result.options.budget_ms,
        "p95_ms": round(result.selected.p95_ms, 1),
        "engine": info.engine,
        "device": info.device,
        "precision": info.precision,
        "threads": reranker.options.threads,
    }
