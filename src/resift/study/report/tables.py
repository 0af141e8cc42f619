"""The tables of a study. Their headers are also the keys of the JSON output."""

from statistics import fmean
from typing import Any

from resift.evaluation.measures import JUDGED_MEASURE
from resift.reporting.comparison import format_verdict
from resift.reporting.tables import Cell, Table
from resift.study.analysis import Analysis, Contrast, build_score_matrix

_NO_TRAINING_SET: dict[str, Any] = {"design": "untrained", "queries": 0, "judgments": 0}


def build_tables(analysis: Analysis) -> dict[str, Table]:
    return {
        "scores": _build_scores_table(analysis),
        "arms": _build_arms_table(analysis),
        "baselines": _build_contrasts_table(analysis.baseline_contrasts, analysis.measure),
        "pairs": _build_contrasts_table(analysis.arm_contrasts, analysis.measure),
    }


def _build_scores_table(analysis: Analysis) -> Table:
    _, *other_measures = dict.fromkeys([*analysis.spec.measures, JUDGED_MEASURE])
    rows: list[list[Cell]] = []
    for (test_name, name), estimate in analysis.estimates.items():
        means = [
            float(build_score_matrix(analysis.systems[name], test_name, measure).mean())
            for measure in other_measures
        ]
        fractions = [
            fraction
            for result in analysis.list_results(name)
            if (fraction := result.tests[test_name].truncated_fraction) is not None
        ]
        rows.append([test_name, name, *estimate[:3], *means, fmean(fractions) if fractions else None])
    caption = (
        "Means over queries and seeds. Low and High bound the 95% confidence interval, which covers both. "
        "Cut is the fraction of pairs that were truncated."
    )
    return Table(
        ["Test", "Arm", analysis.measure, "Low", "High", *other_measures, "Cut"], rows, caption, labels=2
    )


def _build_arms_table(analysis: Analysis) -> Table:
    prices = analysis.spec.prices
    rows: list[list[Cell]] = []
    for name, by_seed in analysis.arms.items():
        results = analysis.list_results(name)
        training_sets = [result.training_set or _NO_TRAINING_SET for result in results]
        query_count = round(fmean(training_set["queries"] for training_set in training_sets))
        judgment_count = round(fmean(training_set["judgments"] for training_set in training_sets))
        rows.append(
            [
                name,
                training_sets[0]["design"],
                len(by_seed),
                query_count,
                judgment_count,
                *([round(query_count * prices.query + judgment_count * prices.judgment)] if prices else []),
                round(fmean(result.seconds for result in results)),
                analysis.compute_validation_mean(name),
                analysis.selection_counts[name],
            ]
        )
    header = ["Arm", "Design", "Seeds", "Queries", "Judgments", *(["Price"] if prices else []), "Seconds"]
    caption = (
        "Design is training queries / pairs per query. Costs are per trial. Chosen is how often the arm had "
        f"the best validation score, out of {analysis.selection_counts.total()} (one per seed and fold)."
    )
    return Table([*header, f"Validation {analysis.measure}", "Chosen"], rows, caption, labels=2)


def _build_contrasts_table(contrasts: list[Contrast], measure: str) -> Table:
    rows: list[list[Cell]] = [
        [
            contrast.test_name,
            contrast.arm,
            contrast.reference,
            *contrast.estimate[:3],
            contrast.p_holm,
            format_verdict(
                contrast.is_significant, contrast.estimate.mean, contrast.estimate.detectable, contrast.p_holm
            ),
        ]
        for contrast in contrasts
    ]
    caption = (
        f"Change is the {measure} of Arm minus that of Against. Holm's correction covers the rows of each "
        "test set. The minimum detectable effect is that of a single uncorrected test."
    )
    return Table(
        ["Test", "Arm", "Against", "Change", "Low", "High", "p (Holm)", "Verdict"], rows, caption, labels=3
    )
