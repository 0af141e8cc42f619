"""Measuring each model's settings on the tuning queries. Nothing here can read the reported queries."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice, pairwise
from pathlib import Path

from resift.data.collection import Collection
from resift.data.trec import Run
from resift.errors import ResiftError
from resift.pipeline import calibration
from resift.pipeline.candidates import has_unordered_candidates
from resift.pipeline.journal import TaskScores
from resift.pipeline.scoring import CascadeRequest, ScoringTask, score_tasks
from resift.pipeline.stages import QuerySet
from resift.pipeline.tuning import FUSE_WEIGHTS, TuningObjective, list_depths
from resift.progress import log
from resift.ranking.settings import FusionInput, RankingSettings
from resift.reranker import Reranker
from resift.tuning.latency import VERIFICATION_SAMPLE_COUNT, LatencyMeter
from resift.tuning.options import TuningOptions
from resift.tuning.selection import (
    Trial,
    find_best_trial,
    is_within_noise,
    list_eligible_trials,
    select_trial,
    select_weight,
)


class TrialRunner:
    """Candidates with no order are all scored and never fused, since callers will pass them in no order."""

    def __init__(
        self,
        collection: Collection,
        rerankers: Sequence[Reranker],
        options: TuningOptions,
        journal: Path | None,
    ) -> None:
        self._is_ordered = not has_unordered_candidates(collection)
        self.queries = QuerySet(collection, options.max_depth if self._is_ordered else None)
        self._rerankers = rerankers
        self._options = options
        self._journal = journal
        self._max_depth = min(self.queries.depth, max(map(len, self.queries.first_stage.values())))
        is_by_rank = options.fusion == "ranks" or _has_only_ranks(dict(self.queries.first_stage))
        self._fuse_by: FusionInput = "ranks" if is_by_rank else "scores"
        self._objective = TuningObjective.from_queries(
            self.queries, collection.qrels, options.measure, self._fuse_by
        )
        self._first_stage_values = self._compute_values({}, 0, 0)
        timed_tasks = list(islice(self.queries.tasks, VERIFICATION_SAMPLE_COUNT))
        self._meters = [LatencyMeter(reranker, timed_tasks) for reranker in rerankers]

    def run_trials(self) -> tuple[list[Trial], Trial]:
        """All trials, and the selected one."""
        model_trials = [self._measure_depths(index) for index in range(len(self._rerankers))]
        trials = [trial for group in model_trials for trial in group]
        if self._is_ordered:
            best_index = find_best_trial(trials).model_index
            trials.insert(
                0,
                Trial(best_index, RankingSettings(depth=0), self._first_stage_values, 0.0, fits_budget=True),
            )
        if self._options.cascade:
            feasible_trials = [trial for trial in trials if trial.fits_budget]
            trials += filter(None, (self._measure_cascade(group, feasible_trials) for group in model_trials))
        return self._select_verified(trials)

    def _measure_depths(self, model_index: int) -> list[Trial]:
        """Rising depths, up to the first that exceeds the budget. Each scores only the pairs that it adds."""
        reranker = self._rerankers[model_index]
        logits: Run = {query_id: {} for query_id in self.queries.first_stage}
        trials: list[Trial] = []
        p95_ms = 0.0
        for start, depth in pairwise(
            list_depths(self._max_depth) if self._is_ordered else [0, self._max_depth]
        ):
            settings = RankingSettings(depth=depth if self._is_ordered else None, fuse_by=self._fuse_by)
            latency = self._meters[model_index].screen_setting(settings)
            # A greater depth is never cheaper, even if noise made it measure so.
            p95_ms = max(p95_ms, latency.p95)
            for query_id, new_logits in self._score_ranks(reranker, start, depth).items():
                logits[query_id] |= new_logits
            weight, values = self._select_weight(logits, depth)
            settings = replace(settings, fuse_weight=weight)
            fits_budget = latency.fits_budget(self._options.budget_ms)
            trials.append(Trial(model_index, settings, values, p95_ms, fits_budget, logits))
            self._log_trial(trials[-1])
            if not fits_budget:
                break
        return trials

    def _score_ranks(
        self, reranker: Reranker, start: int, stop: int, cascade_request: CascadeRequest | None = None
    ) -> Run:
        """The logits of the candidates with a first-stage index in `range(start, stop)`."""
        query_ids = [query_id for query_id, hits in self.queries.first_stage.items() if len(hits) > start]
        tasks = (
            ScoringTask(task.query_id, task.query, dict(islice(task.passages.items(), start, stop)))
            for task in self.queries.tasks
            if len(task.passages) > start
        )
        results = score_tasks(
            reranker, tasks, self._journal, len(query_ids), cascade_request, is_journal_shared=True
        )
        return {query_id: scores.logits for query_id, scores in zip(query_ids, results, strict=True)}

    def _compute_values(self, logits: Run, depth: int, weight: float) -> list[float]:
        scores = {query_id: TaskScores(values, 0, 0) for query_id, values in logits.items()}
        return replace(self._objective, scores=scores).compute_values(depth, weight)

    def _select_weight(self, logits: Run, depth: int) -> tuple[float, list[float]]:
        """The selected weight and its values. Weight 1 is the trial at depth 0."""
        weights = FUSE_WEIGHTS[:-1] if self._is_ordered and self._options.fusion != "none" else [0.0]
        values = {weight: self._compute_values(logits, depth, weight) for weight in weights}
        weight = select_weight(values, self._first_stage_values)
        return weight, values[weight]

    def _measure_cascade(self, model_trials: list[Trial], feasible_trials: list[Trial]) -> Trial | None:
        """The cascade at the depth that is best without fusion, if it could be selected."""
        model_index = model_trials[0].model_index
        reranker = self._rerankers[model_index]
        top_k = self._options.top_k
        plain_trials = [
            replace(
                trial, values=self._compute_values(trial.logits, trial.settings.depth or self._max_depth, 0)
            )
            for trial in model_trials
        ]
        plain_trial = select_trial(plain_trials)
        depth = plain_trial.settings.depth or self._max_depth
        is_competitive = not feasible_trials or is_within_noise(
            plain_trial.values, find_best_trial(list_eligible_trials(feasible_trials)).values
        )
        if depth <= top_k or not is_competitive or not calibration.can_stop_early(reranker):
            return None
        collection = replace(self.queries.collection, candidates=self.queries.first_stage)
        tasks = calibration.select_calibration_tasks(collection, calibration.DEFAULT_QUERY_COUNT, depth)
        if len(tasks) < calibration.MIN_QUERY_COUNT:
            return None
        cascade = calibration.fit_to_tasks(reranker, tasks, calibration.DEFAULT_KEEP, collection.title)
        if not cascade.find_rule(top_k):
            log.info("%s: no cascade keeps the top %d at depth %d.", reranker.info.model, top_k, depth)
            return None
        settings = replace(plain_trial.settings, fuse_weight=0.0, cascade=True, top_k=top_k)
        latency = self._meters[model_index].screen_setting(settings, cascade)
        logits = self._score_ranks(reranker, 0, depth, CascadeRequest(top_k, cascade))
        values = self._compute_values(logits, depth, 0)
        fits_budget = latency.fits_budget(self._options.budget_ms)
        trial = Trial(model_index, settings, values, latency.p95, fits_budget, logits, cascade)
        self._log_trial(trial)
        return trial

    def _select_verified(self, trials: list[Trial]) -> tuple[list[Trial], Trial]:
        """Time the selected trial again, since selection favors lucky timings. Repeat until one fits."""
        budget_ms = self._options.budget_ms
        while feasible_trials := [trial for trial in trials if trial.fits_budget]:
            selected = select_trial(feasible_trials)
            if budget_ms is None or selected.settings.depth == 0:
                return trials, selected
            latency = self._meters[selected.model_index].verify_setting(selected.settings, selected.cascade)
            verified = replace(selected, p95_ms=latency.p95, fits_budget=latency.fits_budget(budget_ms))
            self._log_trial(verified)
            trials = [verified if trial is selected else trial for trial in trials]
            if verified.fits_budget:
                return trials, verified
            trials = [
                replace(trial, fits_budget=False) if _is_deeper(trial, verified) else trial
                for trial in trials
            ]
        raise ResiftError(
            f"No model scores all candidates within budget_ms={budget_ms:g} and its margin: the lowest p95 "
            f"is {min(trial.p95_ms for trial in trials):.1f} ms. Raise the budget, add a smaller --model, or "
            "give the candidates a rank column, so that a smaller depth can be selected."
        )

    def _log_trial(self, trial: Trial) -> None:
        log.info(
            "%s, %s: %s %.4f, p95 %.1f ms%s.",
            self._rerankers[trial.model_index].info.model,
            trial.settings,
            self._options.measure,
            trial.quality,
            trial.p95_ms,
            "" if trial.fits_budget else ", over the budget",
        )


def _is_deeper(trial: Trial, other: Trial) -> bool:
    """Whether `trial` is `other` at a greater depth."""
    is_same_system = trial.model_index == other.model_index and trial.cascade is other.cascade
    return is_same_system and (trial.settings.depth or 0) > (other.settings.depth or 0)


def _has_only_ranks(first_stage: Run) -> bool:
    """Readers store a rank as its negative. Other tools write ranks as scores that fall by 1."""
    score_lists = [sorted(hits.values()) for hits in first_stage.values()]
    return all(score <= 0 and score == int(score) for scores in score_lists for score in scores) or all(
        higher - lower == 1 for scores in score_lists for lower, higher in pairwise(scores)
    )
