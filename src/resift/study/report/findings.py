"""The conclusions of a study and their caveats, as sentences."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from resift.evaluation.measures import JUDGED_MEASURE
from resift.pipeline.stages import FIRST_STAGE
from resift.sampling.summary import format_shortfall
from resift.study.analysis import SELECTED, Analysis, Contrast, build_score_matrix
from resift.study.spec import Prices

_MIN_JUDGED_FRACTION = 0.5
_MIN_SEED_COUNT = 3


def list_findings(analysis: Analysis, failures: Mapping[str, str]) -> list[str]:
    """The first finding answers the study's question."""
    failure_findings = [
        f"The trial {label} failed, so its seed is excluded, which may bias its arm's score upward: {message}"
        for label, message in failures.items()
    ]
    if not analysis.arms:
        return ["No arm has a complete seed, so no comparison is possible.", *failure_findings]
    findings = [" ".join(_answer_question(analysis)), *failure_findings]
    if SELECTED in analysis.systems:
        findings.append(_describe_selection(analysis))
    for test in analysis.spec.tests:
        sentences = [
            *_describe_baselines(analysis, test.name),
            *_describe_arm_differences(analysis, test.name),
        ]
        if seen_count := analysis.plan.seen_query_counts[test.name]:
            sentences.append(
                f"{seen_count} queries are excluded: a starting model was trained or selected on them."
            )
        query_count = analysis.count_test_queries(test.name)
        findings.append(f"On {test.title}, with {query_count:,} queries: {' '.join(sentences)}")
    if (prices := analysis.spec.prices) and prices.budget and SELECTED in analysis.systems:
        findings.append(_recommend_budget_arm(analysis, prices))
    return [*findings, *_describe_caveats(analysis)]


def _answer_question(analysis: Analysis) -> Iterator[str]:
    """A sentence per test set, which sorts the arms into better than the reference, worse, and neither."""
    if not analysis.is_conclusive:
        yield "The study is inconclusive, because no arm is significantly better than all of its baselines."
    reference = _format_system(analysis.reference)
    for test in analysis.spec.tests:
        arms_by_relation = defaultdict(list)
        contrasts = analysis.list_reference_contrasts(test.name)
        for contrast in sorted(contrasts, key=lambda contrast: not contrast.is_significant):
            arms_by_relation[_format_relation(contrast)].append(
                f"{contrast.arm} ({contrast.estimate.mean:+.3f})"
            )
        clauses: list[str] = []
        for relation, arms in arms_by_relation.items():
            verb = "is" if len(arms) == 1 else "are"
            clauses.append(f"{_join_names(arms)} {verb} {relation} {'it' if clauses else reference}")
        if clauses:
            yield f"By {analysis.measure} on {test.name}, {', and '.join(clauses)}."


def _join_names(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _describe_selection(analysis: Analysis) -> str:
    counts = analysis.selection_counts
    arms = ", ".join(f"{name} ({count} of {counts.total()})" for name, count in counts.most_common())
    ties = f" Ties, which go to the earlier arm: {analysis.tie_count}." if analysis.tie_count else ""
    return f"Selected by validation score: {arms}.{ties}"


def _describe_baselines(analysis: Analysis, test_name: str) -> Iterator[str]:
    name = SELECTED if SELECTED in analysis.systems else next(iter(analysis.arms))
    contrasts = [
        contrast
        for contrast in analysis.baseline_contrasts
        if (contrast.test_name, contrast.arm) == (test_name, name)
    ]
    if contrasts:
        subject = "The selected arm" if name == SELECTED else name
        yield f"{subject} is {', and '.join(map(_format_contrast, contrasts))}."
    judged_fraction = build_score_matrix(analysis.systems[name], test_name, JUDGED_MEASURE).mean()
    if judged_fraction < _MIN_JUDGED_FRACTION:
        yield f"Only {judged_fraction:.0%} of its top 10 is judged; other passages count as non-relevant."


def _format_system(name: str) -> str:
    return f"the {FIRST_STAGE}" if name == FIRST_STAGE else name


def _format_relation(contrast: Contrast) -> str:
    if not contrast.is_significant:
        return "not significantly different from"
    return "better than" if contrast.estimate.mean > 0 else "worse than"


def _format_contrast(contrast: Contrast) -> str:
    mean, low, high, *_ = contrast.estimate
    comparison = f"{_format_relation(contrast)} {_format_system(contrast.reference)}"
    return f"{comparison} ({mean:+.3f}; 95% interval {low:+.3f} to {high:+.3f})"


def _describe_arm_differences(analysis: Analysis, test_name: str) -> Iterator[str]:
    contrasts = [contrast for contrast in analysis.arm_contrasts if contrast.test_name == test_name]
    worse_arms = defaultdict(list)
    for contrast in contrasts:
        if contrast.is_significant:
            worse_arms[contrast.winner].append(
                contrast.reference if contrast.estimate.mean > 0 else contrast.arm
            )
    yield from (f"{winner} is better than {', '.join(names)}." for winner, names in worse_arms.items())
    if estimates := [contrast.estimate for contrast in contrasts if not contrast.is_significant]:
        scope = (
            f"in {len(estimates)} of the {len(contrasts)} pairs of arms"
            if worse_arms
            else "between any two arms"
        )
        max_bound = max(max(abs(estimate.low), abs(estimate.high)) for estimate in estimates)
        yield (
            f"There is no significant difference {scope}. This does not show equivalence: "
            f"the intervals include differences of up to {max_bound:.3f} {analysis.measure}."
        )


def _recommend_budget_arm(analysis: Analysis, prices: Prices) -> str:
    best_arm = max(analysis.arms, key=analysis.compute_validation_mean)
    size = (analysis.list_results(best_arm)[0].training_set or {}).get("design")
    test_name = analysis.spec.tests[0].name
    win_count = sum(
        contrast.winner == best_arm for contrast in analysis.arm_contrasts if contrast.test_name == test_name
    )
    return (
        f"At {prices.query:g} per query and {prices.judgment:g} per judgment, the arm with the best "
        f"validation score for a budget of {prices.budget:g} is {best_arm} (queries / pairs per query: "
        f"{size}). On {test_name}, it is significantly better than {win_count} of the other "
        f"{len(analysis.arms) - 1} arms."
    )


def _describe_caveats(analysis: Analysis) -> Iterator[str]:
    first_results = {name: analysis.list_results(name)[0] for name in analysis.arms}
    if any(result.settings["new_head"] for result in first_results.values()):
        yield "An untrained model with a new head ranks randomly, so it is a weak baseline."
    if min(map(len, analysis.arms.values())) < _MIN_SEED_COUNT:
        yield f"Some arms have fewer than {_MIN_SEED_COUNT} seeds, too few to estimate training variance."
    for name, result in first_results.items():
        if shortfall := (result.training_set or {}).get("shortfall"):
            yield f"The training set of {name} is smaller than requested by {format_shortfall(shortfall)}."
