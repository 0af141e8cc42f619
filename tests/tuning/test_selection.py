import pytest

from resift.ranking.settings import RankingSettings
from resift.tuning.selection import Trial, is_within_noise, select_trial, select_weight


def make_trial(depth, values):
    return Trial(0, RankingSettings(depth=depth), values, p95_ms=depth, fits_budget=True)


def make_values(win_count, loss_count):
    """Of 100 queries, against a baseline of 0.5 on each."""
    return [1] * win_count + [0] * loss_count + [0.5] * (100 - win_count - loss_count)


BASELINE = make_values(0, 0)


@pytest.mark.parametrize(
    ("best_values", "expected"),
    [
        (make_values(20, 15), True),  # The mean is 0.025, and its standard error 0.030.
        (make_values(20, 10), False),  # 0.050 and 0.027.
        ([0.504] * 100, True),
        ([0.506] * 100, False),
    ],
)
def test_noise_is_one_standard_error_or_a_negligible_loss(best_values, expected):
    assert is_within_noise(BASELINE, best_values) is expected


def test_a_gain_on_one_query_is_noise():
    assert is_within_noise([0] * 7, [1] + [0] * 6)
    assert is_within_noise([0], [1])


@pytest.mark.parametrize(
    ("best_values", "expected_depth"), [(make_values(20, 15), 10), (make_values(20, 12), 50)]
)
def test_the_fastest_trial_within_noise_is_selected(best_values, expected_depth):
    trials = [make_trial(50, best_values), make_trial(10, BASELINE), make_trial(5, [0.2] * 100)]
    assert select_trial(trials).settings.depth == expected_depth


@pytest.mark.parametrize(
    ("best_values", "expected_depth"), [(make_values(20, 12), 0), (make_values(20, 8), 50)]
)
def test_reranking_must_be_significantly_better_than_the_first_stage(best_values, expected_depth):
    """The t statistics are 1.42 and 2.32."""
    assert (
        select_trial([make_trial(0, BASELINE), make_trial(50, best_values)]).settings.depth == expected_depth
    )


NOISY_LOSS = make_values(24, 25)
STEADY_GAIN = [0.52] * 100


def test_a_noisy_trial_that_is_no_better_than_the_first_stage_is_not_selected():
    assert is_within_noise(NOISY_LOSS, STEADY_GAIN)
    trials = [make_trial(0, BASELINE), make_trial(5, NOISY_LOSS), make_trial(50, STEADY_GAIN)]
    assert select_trial(trials).settings.depth == 50


@pytest.mark.parametrize(
    ("unfused_values", "expected_weight"), [(NOISY_LOSS, 0.8), ([0.518] * 100, 0), ([0.51] * 100, 0.8)]
)
def test_fusion_is_kept_if_it_gains_or_is_needed_to_beat_the_first_stage(unfused_values, expected_weight):
    assert select_weight({0.0: unfused_values, 0.8: STEADY_GAIN}, BASELINE) == expected_weight


def test_a_significant_fusion_is_preferred_to_a_higher_mean_that_is_not_significant():
    values = {0.0: [0.9, 0.16] * 10, 0.5: [0.53, 0.51] * 10}
    assert select_weight(values, [0.5] * 20) == 0.5
