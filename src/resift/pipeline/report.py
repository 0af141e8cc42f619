"""The content of the HTML report of `run`, and the part of it that `tune` shares."""

from collections.abc import Mapping
from dataclasses import replace
from typing import cast

from resift.data.trec import Run
from resift.errors import ResiftError
from resift.evaluation.comparison import Comparison
from resift.pipeline.candidates import has_unordered_candidates
from resift.pipeline.results import RunResult, get_stage_name, label_baseline
from resift.pipeline.stages import FIRST_STAGE, QuerySet
from resift.pipeline.tuning import TuningObjective, list_depths
from resift.ranking.settings import FusionInput
from resift.reporting.html_report import Report
from resift.reporting.latency_chart import LatencyChart, LatencyPoint


def make_stage_report(queries: QuerySet, stages: Mapping[str, Run], comparison: Comparison) -> Report:
    """The measured queries in each stage, with the best window of each long passage."""
    collection = queries.collection
    is_ordered_by_bm25 = has_unordered_candidates(collection)
    return Report(
        title=collection.title,
        comparison=label_baseline(comparison, is_ordered_by_bm25),
        runs={get_stage_name(name, is_ordered_by_bm25): run for name, run in stages.items()},
        qrels={query_id: collection.qrels[query_id] for query_id in comparison.queries},
        collection=collection,
        spans={
            query_id: {key: (start, end) for key, (start, end) in scores.spans.items()}
            for query_id, scores in queries.scores.items()
        },
    )


def make_run_report(result: RunResult, queries: QuerySet) -> Report:
    if not result.comparison:
        raise ResiftError(
            "This run was not measured, so it has no report. Add judged queries that are new to the model, "
            "or pass --include-seen."
        )
    settings = result.settings
    work = result.work
    details = {
        "Model": f"{settings.model['model']} in {settings.model['precision']}",
        "Candidates": settings.candidates,
        "Depth": settings.depth,
        "Fusion weight": settings.fuse_weight,
        "Cascade": settings.cascade and f"top {settings.cascade['top_k']}",
        "Minimum score": settings.min_score,
        "Pairs": f"{work.pairs:,} in {work.seconds:,.1f} s, {work.truncated:,} truncated",
    }
    return replace(
        make_stage_report(queries, result.stages, result.comparison),
        latency=_make_depth_chart(result, queries, result.comparison) if settings.depth else None,
        details={name: str(value) for name, value in details.items() if value is not None},
    )


def _make_depth_chart(result: RunResult, queries: QuerySet, comparison: Comparison) -> LatencyChart:
    """The smaller depths, from the run's own logits and before any threshold."""
    settings = result.settings
    measure = comparison.measures[0]
    qrels = {query_id: queries.collection.qrels[query_id] for query_id in comparison.queries}
    objective = TuningObjective.from_queries(queries, qrels, measure, cast(FusionInput, settings.fuse_by))
    max_depth = min(settings.depth, max(map(len, result.stages[FIRST_STAGE].values())))
    points = [
        LatencyPoint(
            "reported queries",
            f"depth {depth}" if depth else "first stage",
            objective.estimate_milliseconds(depth),
            objective.compute_mean(depth, settings.fuse_weight or 0),
            is_selected=depth == max_depth,
        )
        # The cascade would stop other candidates at a smaller depth.
        for depth in ([0, max_depth] if settings.cascade else list_depths(max_depth))
    ]
    if tuning := result.tuning:
        points += [
            LatencyPoint(f"{tuning.source} queries", f"depth {row.depth}", row.milliseconds, row.tuning)
            for row in tuning.sweep
        ]
    return LatencyChart(points, "Mean time per query in a batched pass (ms)", measure)
