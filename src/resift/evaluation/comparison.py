"""Several runs against the same judgments, and paired tests between them."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import combinations
from statistics import fmean
from typing import Any

lazy import numpy as np

from resift.evaluation.measures import Evaluation
from resift.evaluation.run_record import RunRecord
from resift.progress import log
lazy from resift.evaluation import significance  # scipy is slow to import, and one run does not need it.

PRECISION_REMEDY = "Make both runs with the same --precision, such as fp32."

# The change in a measure that precision alone may cause. int8 and bf16 of one fine-tuned model have
# differed by 0.021 in nDCG@10.
_PRECISION_MARGIN = 0.03


@dataclass(frozen=True)
class Difference:
    """A run minus the baseline on one measure. One query gives no interval. The fields are JSON keys."""

    run: str
    measure: str
    mean: float
    low: float | None
    high: float | None
    p: float
    p_holm: float
    significant: bool
    detectable: float | None
    wins: int
    ties: int
    losses: int
    precision_gap: str | None = None
    """Such as "bf16 vs int8", if the precisions could explain a low p. `significant` is then False."""
    baseline: str = ""
    """The run that is subtracted: the first one, unless all pairs are tested."""


@dataclass(frozen=True)
class Comparison:
    """The evaluation of each run, and how each later run differs from the first."""

    evaluations: dict[str, Evaluation]
    differences: list[Difference]
    relevance_level: int
    seen_queries: list[str] = field(default_factory=list)
    """The judged queries that a run's model was trained, validated or tuned on."""
    include_seen: bool = False
    """Whether the evaluations include them."""
    judged_only: bool = False
    """Whether hits without a judgment were removed before measuring."""
    all_pairs: bool = False
    """Whether each run is tested against every earlier one, and not only against the first."""

    @property
    def baseline(self) -> str:
        return next(iter(self.evaluations))

    @property
    def measures(self) -> list[str]:
        return list(self.evaluations[self.baseline].per_query)

    @property
    def queries(self) -> list[str]:
        return list(self.evaluations[self.baseline].per_query[self.measures[0]])

    @property
    def means(self) -> dict[str, dict[str, float]]:
        return {name: evaluation.means for name, evaluation in self.evaluations.items()}

    def list_baseline_tests(self, measure: str) -> list[Difference]:
        return [
            test
            for test in self.differences
            if test.measure == measure and (not self.all_pairs or test.baseline == self.baseline)
        ]

    def rename_runs(self, names: Mapping[str, str]) -> Comparison:
        """A copy for display. A run that `names` lacks keeps its name."""
        return replace(
            self,
            evaluations={names.get(name, name): evaluation for name, evaluation in self.evaluations.items()},
            differences=[
                replace(
                    test, run=names.get(test.run, test.run), baseline=names.get(test.baseline, test.baseline)
                )
                for test in self.differences
            ],
        )

    def describe_seen_queries(self) -> str | None:
        if not self.seen_queries:
            return None
        subject = f"{len(self.seen_queries):,} queries that a model was trained or tuned on"
        if self.include_seen:
            return f"Included: {subject}. They show no gain on new queries."
        return f"Excluded: {subject}. --include-seen measures them too."

    def to_dict(self, per_query: bool = False) -> dict[str, Any]:
        """What `resift eval --json` prints."""
        runs = self.evaluations.items()
        return {
            "version": 1,
            "queries": len(self.queries),
            "relevance_level": self.relevance_level,
            "judged_only": self.judged_only,
            "means": self.means,
            "judged": {name: evaluation.judged for name, evaluation in runs},
            "missing": {name: len(evaluation.missing) for name, evaluation in runs},
            "unjudged": {name: len(evaluation.unjudged) for name, evaluation in runs},
            "excluded": 0 if self.include_seen else len(self.seen_queries),
            "baseline": self.baseline,
            "differences": [asdict(difference) for difference in self.differences],
        } | ({"per_query": {name: evaluation.per_query for name, evaluation in runs}} if per_query else {})


def discount_precision(
    difference: Difference, baseline: RunRecord | None, other: RunRecord | None
) -> Difference:
    """Withhold a verdict that the runs' different precisions could explain."""
    if not (difference.significant and baseline and other) or baseline.precision == other.precision:
        return difference
    # A precision that was forced despite a failed self-check can cost far more than the usual margin.
    margin = max(_PRECISION_MARGIN, baseline.relative_error, other.relative_error)
    exceeds_margin = (difference.low or 0) > margin or (difference.high or 0) < -margin
    if exceeds_margin and baseline.system_key != other.system_key:
        return difference
    gap = f"{other.precision} vs {baseline.precision}"
    log.warning(
        "%s: no verdict on %s, as the precisions (%s) could explain the change. %s",
        difference.run,
        difference.measure,
        gap,
        PRECISION_REMEDY,
    )
    return replace(difference, significant=False, precision_gap=gap)


def compute_differences(baseline: Evaluation, other: Evaluation, measure: str) -> list[float]:
    """Each query's value minus the baseline's, rounded so that float noise is a tie."""
    before = baseline.per_query[measure]
    return [round(other.per_query[measure][query] - before[query], 12) for query in sorted(before)]


def run_paired_tests(
    evaluations: Mapping[str, Evaluation],
    measures: Sequence[str] | None = None,
    seed: int = 0,
    all_pairs: bool = False,
) -> list[Difference]:
    """Test each evaluation against the first, or against every earlier one, on the given measures or on all.

    Holm's correction covers all of the tests. It is valid although tests that share a run are dependent.
    """
    first_name = next(iter(evaluations))
    samples = {
        (baseline, name, measure): np.array(
            compute_differences(evaluations[baseline], evaluations[name], measure)
        )
        for measure in measures or evaluations[first_name].per_query
        for baseline, name in combinations(evaluations, 2)
        if all_pairs or baseline == first_name
    }
    p_values = [significance.compute_p_value(sample, seed) for sample in samples.values()]
    differences = []
    for ((baseline, name, measure), sample), p, p_holm in zip(
        samples.items(), p_values, significance.apply_holm_correction(p_values), strict=True
    ):
        low, high = significance.compute_interval(sample, seed) if len(sample) > 1 else (None, None)
        differences.append(
            Difference(
                run=name,
                measure=measure,
                mean=fmean(sample),
                low=low,
                high=high,
                p=p,
                p_holm=p_holm,
                significant=p_holm < significance.ALPHA,
                detectable=significance.compute_detectable_effect(sample) if len(sample) > 1 else None,
                wins=int((sample > 0).sum()),
                ties=int((sample == 0).sum()),
                losses=int((sample < 0).sum()),
                baseline=baseline,
            )
        )
    return differences
