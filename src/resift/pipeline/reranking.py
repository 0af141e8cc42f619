"""`resift.run`: retrieve candidates, re-rank them, and evaluate each stage."""

from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path

from resift.cascade.store import load_cascade
from resift.cluster.executor import WorkerPool
from resift.cluster.scorer import PoolScorer
from resift.data.collection import Collection
from resift.data.loading import load_with_options
from resift.data.options import ColumnNames, LabelMap, TableOptions
from resift.data.query_store import QueryStore
from resift.data.readers.detect import Source
from resift.data.trec import Qrels, RunSource, RunView, check_ids
from resift.engines.info import ModelInfo
from resift.errors import ResiftError
from resift.evaluation.measures import (
    DEFAULT_MEASURES,
    MISSING_MEASURES_MESSAGE,
    can_measure,
    parse_measures,
    validate_qrels,
)
from resift.models.options import DEFAULT_MODEL, ModelOptions
from resift.pipeline import tuning
from resift.pipeline.candidates import has_unordered_candidates
from resift.pipeline.options import RunOptions
from resift.pipeline.output import claim_run_files, find_model_directory, save_run_and_record
from resift.pipeline.report import make_run_report
from resift.pipeline.results import RunResult, RunSettings, ScoringStatistics
from resift.pipeline.scoring import CascadeRequest, score_tasks, serialize_info
from resift.pipeline.seen_queries import exclude_seen_judgments, find_seen_queries
from resift.pipeline.stages import QuerySet
from resift.progress import log
from resift.ranking.settings import RankingSettings
from resift.ranking.tuned import read_tuned_settings
from resift.reporting.html_report import claim_report, write_report
from resift.reporting.plots import check_plot
from resift.reranker import Reranker

_DEFAULT_TOP_K = 10


def run(
    data: Source,
    output: str | Path | None = None,
    *,
    model: str | Path | ModelOptions | Reranker = DEFAULT_MODEL,
    depth: int | None = None,
    split: str | None = None,
    candidates: RunSource | None = None,
    relevance_level: int | None = None,
    language: str | None = None,
    columns: ColumnNames | None = None,
    label_map: LabelMap | None = None,
    encoding: str | None = None,
    measures: str | Sequence[str] = DEFAULT_MEASURES,
    sweep_depth: bool = False,
    fuse: bool = False,
    fuse_weight: float | None = None,
    cascade: bool | None = None,
    top_k: int | None = None,
    min_score: float | None = None,
    report: str | Path | None = None,
    plot: str | Path | None = None,
    include_seen: bool = False,
    overwrite: bool = False,
    executor: Executor | None = None,
) -> RunResult:
    """Re-rank each query's top `depth` (100) candidates, and measure every stage if there are judgments.

    `data` and its options are those of `load`; it may be a `Collection`.
    The run is written to `output`, and its settings and measures to `output` + ".json". Until then, scores
    are appended to `output` + ".partial", from which the same call resumes. If one of the three is a file
    that resift did not write, `overwrite` is required.
    `fuse` selects a `fuse_weight` and `sweep_depth` recommends a depth, by the first of `measures`, on
    queries that are not reported. `cascade` finds the `top_k` (10) faster; the candidates that it stops rank
    below, in first-stage order. Queries that the model was trained or validated on are ranked, but are
    measured only with `include_seen`.
    `min_score` omits the passages that `Reranker.rerank` would omit. A tuned model supplies the defaults of
    `depth`, `fuse_weight`, `cascade`, `top_k` and `min_score`, unless `fuse` or `sweep_depth` is set.
    `report` is an HTML file that shows how each query changed, and `plot` a file for `RunResult.plot`.
    The workers of `executor`, which may be a Dask `Client`, do the scoring. They need no access to the data
    or the model.
    """
    if not isinstance(model, ModelOptions | Reranker):
        model = ModelOptions(str(model))
    model_directory = find_model_directory(model)
    tuned = read_tuned_settings(model_directory) if model_directory else None
    model_options = model if isinstance(model, ModelOptions) else model.options
    options = RunOptions(
        depth=depth,
        measures=measures,
        sweep_depth=sweep_depth,
        fuse=fuse,
        fuse_weight=fuse_weight,
        cascade=cascade,
        top_k=top_k,
        min_score=min_score,
        include_seen=include_seen,
        tuned=tuned.get_ranking(model_options) if tuned else None,
    )
    pool = WorkerPool(executor)
    table_options = replace(TableOptions.from_keywords(columns, label_map, encoding), spills_runs=True)
    collection = load_with_options(data, table_options, split, candidates, relevance_level, language)
    data_name = str(data) if isinstance(data, str | Path) else collection.name
    output_path, report_path, plot_path = (
        Path(path).expanduser() if path else None for path in (output, report, plot)
    )
    inputs = (*collection.input_paths, model_directory)
    with ExitStack() as stack:
        if plot_path:
            check_plot(plot_path, overwrite=overwrite, inputs=(*inputs, output_path, report_path))
        if report_path:
            if not collection.qrels:
                raise ResiftError(f"--report needs judgments, but {collection.title} has none. Add labels.")
            stack.enter_context(claim_report(report_path, overwrite=overwrite, inputs=(*inputs, output_path)))
        journal = (
            stack.enter_context(claim_run_files(output_path, inputs, overwrite)) if output_path else None
        )
        result, queries, final_run = _rerank_collection(collection, data_name, model, pool, options, journal)
        if output_path and journal:
            save_run_and_record(final_run, result.to_dict(), output_path, collection, queries.first_stage)
            journal.unlink(missing_ok=True)
        if report_path:
            write_report(report_path, make_run_report(result, queries))
    if plot_path:
        result.plot(plot_path, overwrite=overwrite)
    return result


def _rerank_collection(
    collection: Collection,
    data_name: str,
    model: ModelOptions | Reranker,
    pool: WorkerPool,
    options: RunOptions,
    journal: Path | None,
) -> tuple[RunResult, QuerySet, RunView]:
    # The data is validated before the model is loaded.
    ranking = options.ranking
    is_unordered = has_unordered_candidates(collection)
    if is_unordered and (options.fuse or ranking.fuse_weight):
        raise ResiftError(
            "--fuse and --fuse-weight need first-stage scores, but the candidates have no rank or score. "
            "Add a rank column to the table, pass a run as --candidates, or use --fuse-weight 0."
        )
    qrels = _get_measurable_qrels(collection, options)
    queries = QuerySet(collection, ranking.depth)
    if journal:
        check_ids(queries.first_stage)

    with pool:
        scorer = PoolScorer(model, pool)
        cascade_request = _load_cascade(scorer.info, ranking, collection)
        seen_queries = find_seen_queries(scorer.info, collection)
        plan = tuning.QueryPlan(
            qrels if options.include_seen else exclude_seen_judgments(qrels, seen_queries)
        )
        if options.needs_tuning:
            models = [] if options.include_seen else [scorer.info]
            plan = tuning.plan_tuning(collection, plan.reported_qrels, models)
        dev = QuerySet(plan.dev, ranking.depth) if plan.dev else None
        _score_queries(scorer, [queries, dev] if dev else [queries], journal, cascade_request)

    tuning_result = None
    if options.needs_tuning:
        ranking, tuning_result = _tune_settings(dev or queries, queries, plan, options)
    stages = queries.build_stages(ranking, show_fusion=options.fuse or options.fuse_weight is not None)
    comparison = None
    if plan.reported_qrels:
        comparison = replace(
            queries.compare_stages(stages, plan.reported_qrels, options.measures),
            seen_queries=[query_id for query_id in seen_queries if query_id in qrels],
            include_seen=options.include_seen,
        )
    settings = RunSettings(
        data=data_name,
        split=collection.split,
        candidates=str(
            collection.candidates_file or ("the given candidates" if collection.candidates else "BM25")
        ),
        language=collection.language,
        depth=queries.depth,
        fuse_weight=ranking.fuse_weight if "fused" in stages else None,
        model=serialize_info(scorer.info),
        cascade=cascade_request.to_dict() if cascade_request else None,
        ordered_by_bm25=is_unordered,
        fuse_by=ranking.fuse_by,
        min_score=ranking.min_score or None,
    )
    work = ScoringStatistics(
        queries=len(queries.scores),
        pairs=sum(min(queries.depth, len(hits)) for hits in queries.first_stage.values()),
        truncated=sum(scores.truncated for scores in queries.scores.values()),
        seconds=sum(scores.seconds for scores in queries.scores.values()),
    )
    result = RunResult(
        stages,
        settings,
        work,
        comparison,
        tuning_result,
        seen_queries,
        options.include_seen,
    )
    return result, queries, next(reversed(stages.values()))


def _get_measurable_qrels(collection: Collection, options: RunOptions) -> Qrels:
    """The judgments, or none if nothing can be measured and no option needs measures."""
    if not options.needs_tuning and not (collection.qrels and can_measure()):
        log.warning(
            "The run will not be measured. %s",
            MISSING_MEASURES_MESSAGE if collection.qrels else "No query is judged.",
        )
        return {}
    parse_measures(options.measures, collection.relevance_level)
    return validate_qrels(collection.qrels)


def _load_cascade(info: ModelInfo, ranking: RankingSettings, collection: Collection) -> CascadeRequest | None:
    if not ranking.cascade:
        return None
    cascade = load_cascade(info)
    top_k = ranking.top_k or _DEFAULT_TOP_K
    if not cascade.find_rule(top_k):
        log.warning("The cascade has no rule for the top %d, so every candidate is scored in full.", top_k)
        return None
    if cascade.data == collection.title:
        log.warning("The cascade was fitted on these queries, so it may miss more on others.")
    return CascadeRequest(top_k, cascade)


def _score_queries(
    scorer: PoolScorer,
    query_sets: list[QuerySet],
    journal: Path | None,
    cascade_request: CascadeRequest | None,
) -> None:
    """Fill in the `scores` of each set, in one pass that shares the journal."""
    tasks = chain.from_iterable(query_set.tasks for query_set in query_sets)
    task_count = sum(len(query_set.tasks) for query_set in query_sets)
    results = score_tasks(scorer, tasks, journal, task_count, cascade_request)
    for query_set in query_sets:
        query_set.scores = QueryStore((query_id, next(results)) for query_id in query_set.first_stage)


def _tune_settings(
    tuning_queries: QuerySet, queries: QuerySet, plan: tuning.QueryPlan, options: RunOptions
) -> tuple[RankingSettings, tuning.Tuning]:
    """The settings to apply, and what was selected on which queries."""
    measure = next(iter(parse_measures(options.measures)))
    tuning_objective = tuning.TuningObjective.from_queries(tuning_queries, plan.tuning_qrels, measure)
    reported_objective = tuning.TuningObjective.from_queries(queries, plan.reported_qrels, measure)
    ranking = options.ranking
    if options.fuse:
        ranking = replace(ranking, fuse_weight=tuning_objective.select_fuse_weight(queries.depth))
    rows = (
        tuning.sweep_depths(tuning_objective, reported_objective, ranking.fuse_weight)
        if options.sweep_depth
        else []
    )
    return ranking, tuning.Tuning(
        source=plan.source,
        queries=list(plan.tuning_qrels),
        measure=measure,
        sweep=rows,
        recommended_depth=tuning.recommend_depth(rows) if rows else None,
        chose_weight=options.fuse,
    )
