import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from resift.evaluation import significance
from resift.evaluation.significance import (
    apply_holm_correction,
    compute_detectable_effect,
    compute_interval,
    compute_p_value,
)


def simulate_runs(seed, queries, gain=0.0):
    """Per-query values as measures have them: bounded, correlated, and often tied."""
    rng = np.random.default_rng(seed)
    difficulty = rng.random(queries)
    return [np.clip(difficulty + rng.normal(shift, 0.2, queries), 0, 1).round(1) for shift in (0, gain)]


@pytest.mark.parametrize(("queries", "tolerance"), [(6, 1e-12), (12, 1e-12), (40, 0.02), (150, 0.02)])
def test_the_p_value_agrees_with_scipys_paired_permutation_test(queries, tolerance):
    before, after = simulate_runs(queries, queries, gain=0.04)
    expected = stats.permutation_test(
        (after, before), lambda a, b, axis: np.mean(a - b, axis), permutation_type="samples", rng=1
    )
    assert compute_p_value((after - before).round(12), seed=0) == pytest.approx(
        expected.pvalue, abs=tolerance
    )


@pytest.mark.parametrize(("differences", "expected"), [([0.1] * 5, 2 / 32), ([0, 0], 1), ([0, 0.4], 1)])
def test_p_values_worked_out_on_paper(differences, expected):
    assert compute_p_value(np.array(differences), seed=0) == expected


def test_the_interval_is_near_students_on_many_queries():
    before, after = simulate_runs(0, 300, gain=0.05)
    assert compute_interval(after - before, seed=0) == pytest.approx(
        stats.ttest_rel(after, before).confidence_interval(), abs=0.002
    )


def test_about_one_test_in_twenty_is_a_false_positive(monkeypatch):
    monkeypatch.setattr(significance, "_RESAMPLE_COUNT", 999)
    is_significant = [
        compute_p_value(np.subtract(*simulate_runs(seed, 50)), seed) < 0.05 for seed in range(1000)
    ]
    assert 0.03 <= np.mean(is_significant) <= 0.065


def test_holm_keeps_that_rate_over_a_family():
    families = np.random.default_rng(0).random((2000, 6))
    assert 0.035 <= np.mean([min(apply_holm_correction(list(family))) < 0.05 for family in families]) <= 0.065


def test_the_detectable_difference_has_80_percent_power():
    noise = np.random.default_rng(0).normal(0, 0.2, (2000, 50))
    gain = np.mean([compute_detectable_effect(sample) for sample in noise[:200]])
    assert np.mean(stats.ttest_1samp(noise + gain, 0, axis=1).pvalue < 0.05) == pytest.approx(0.8, abs=0.03)


def test_holm_worked_out_on_paper():
    assert apply_holm_correction([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])


@given(st.lists(st.floats(0, 1), max_size=8))
def test_holm_lies_between_no_correction_and_bonferronis(p_values):
    assert all(
        p <= adjusted <= min(1, len(p_values) * p)
        for p, adjusted in zip(p_values, apply_holm_correction(p_values), strict=True)
    )


def simulate_differences(rng, seeds=3, queries=40, seed_std=0.1):
    """Differences with no true effect: a query effect, a seed effect and their interaction."""
    parts = ((0.1, (1, queries)), (seed_std, (seeds, 1)), (0.1, (seeds, queries)))
    return sum(rng.normal(0, size, shape) for size, shape in parts)


NULL_MODELS = {
    "seeds dominate": (0.02, 0.1, 0.02),
    "seeds exceed queries": (0.1, 0.04, 0.02),
    "equal errors": (0.1, 0.016, 0.02),
    "queries dominate": (0.2, 0.001, 0.02),
    "interaction dominates": (0.01, 0.001, 0.2),
    "mixed": (0.1, 0.1, 0.1),
}
"""Standard deviations of the query effect, the seed effect and their interaction."""


def simulate_null(model, study_count, seed_count=3, query_count=40):
    rng = np.random.default_rng(0)
    shapes = ((1, query_count), (seed_count, 1), (seed_count, query_count))
    return sum(
        rng.normal(0, deviation, (study_count, *shape))
        for deviation, shape in zip(NULL_MODELS[model], shapes, strict=True)
    )


@pytest.mark.parametrize("seed_count", [2, 3, 5])
@pytest.mark.parametrize("model", NULL_MODELS)
def test_the_false_positive_rate_across_seeds_is_at_most_the_stated_level(model, seed_count):
    """A mean within the margin is never significant, as the next test shows, so this is an upper bound."""
    study_count = 20_000
    values = simulate_null(model, study_count, seed_count)
    for level in (0.05, 0.05 / 6):  # The second is Holm's first step over six pairs.
        rate = np.mean(np.abs(values.mean(axis=(1, 2))) > significance.compute_margin(values, level / 2))
        assert rate <= level + 2 * np.sqrt(level / study_count)


def test_a_result_across_seeds_is_significant_only_beyond_the_margin(monkeypatch):
    monkeypatch.setattr(significance, "_RESAMPLE_COUNT", 199)
    values = simulate_null("seeds exceed queries", 300)
    estimates = [significance.estimate_across_seeds(study) for study in values]
    for study, estimate in zip(values, estimates, strict=True):
        assert significance.compute_margin(study, estimate.p / 2) <= abs(estimate.mean) + 1e-9
    assert 0 < np.mean([estimate.p < 0.05 for estimate in estimates]) <= 0.05
    assert np.mean([estimate.low <= 0 <= estimate.high for estimate in estimates]) >= 0.95
    assert np.mean([significance.compute_p_value(study.mean(0), 0) < 0.05 for study in values]) > 0.2


def test_with_no_query_variance_the_result_is_students_test_over_seeds():
    by_seed = np.array([0.05, 0.08, 0.12])
    estimate = significance.estimate_across_seeds(np.repeat(by_seed[:, None], 40, axis=1))
    expected = stats.ttest_1samp(by_seed, 0)
    assert (estimate.p, estimate.low, estimate.high) == pytest.approx(
        (expected.pvalue, *expected.confidence_interval())
    )


def test_an_effect_is_found_across_seeds_and_one_seed_is_the_plain_test():
    sample = simulate_differences(np.random.default_rng(0), seed_std=0.01) + 0.1
    estimate = significance.estimate_across_seeds(sample)
    assert estimate.p < 0.01 and 0 < estimate.low < 0.1 < estimate.high
    single_seed = significance.estimate_across_seeds(sample[:1])
    assert (single_seed.low, single_seed.high) == significance.compute_interval(sample[0], 0)
    assert single_seed.p == significance.compute_p_value(sample[0], 0)
