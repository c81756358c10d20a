"""Intervals, bands and bounds, on plain scores."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from ope import Estimate
from ope.inference.bounds import LIMITS
from ope.inference.estimate import ratio, weighted_sum
from ope.inference.multiplicity import benjamini_hochberg, holm, multiplicity_columns, simultaneous_level
from ope.inference.small_sample import OutcomeWeights, adjust_for_sparsity, allow_for_unseen_event
from ope.inference.sums import ScoreSums


def covers(estimate, truth):
    low, high = estimate.interval()
    return low <= truth <= high


def test_independent_scores_give_students_interval():
    scores = np.random.default_rng(0).normal(size=12)
    estimate, test = Estimate.from_scores(scores, np.arange(12)), stats.ttest_1samp(scores, 0)
    assert estimate.interval() == pytest.approx(tuple(test.confidence_interval()))
    assert estimate.p_value == pytest.approx(test.pvalue)


def test_unequal_clusters_keep_their_coverage_where_the_usual_interval_loses_it():
    rng, cluster = np.random.default_rng(0), np.repeat(np.arange(12), [40, 30] + [3] * 10)
    ours, usual = [], []
    for _ in range(1500):
        scores = rng.normal(size=len(cluster)) + 0.5 * rng.normal(size=12)[cluster]
        sums = np.bincount(cluster, scores - scores.mean())
        ours.append(covers(Estimate.from_scores(scores, cluster), 0))
        usual.append(covers(Estimate(scores.mean(), np.sqrt(12 / 11 * sums @ sums) / len(scores), 11), 0))
    assert np.mean(usual) < 0.88 < 0.92 < np.mean(ours)


def test_a_contrast_that_rests_on_few_units_keeps_its_coverage():
    rng, units = np.random.default_rng(0), np.arange(400)
    ours, plain = [], []
    for _ in range(1500):
        weights = 2.0 * (rng.random(400) < 0.03)
        estimate = Estimate.from_scores(weights * ((rng.random(400) < 0.15) - 0.05), units)
        plain.append(covers(estimate, 0.006))
        ours.append(covers(adjust_for_sparsity(estimate, OutcomeWeights.of(weights, units), 0.8), 0.006))
    assert np.mean(plain) < 0.87 < 0.93 < np.mean(ours)


@pytest.mark.parametrize("events", [0, 1, 4, 20])
def test_the_allowance_for_rare_events_gives_the_poisson_limit(events):
    units = np.arange(5000)
    estimate = Estimate.from_scores(1.0 * (units < events), units)
    widened = allow_for_unseen_event(estimate, OutcomeWeights.of(np.ones(5000), units), 1.0)
    assert 5000 * widened.interval()[1] == pytest.approx(stats.gamma.ppf(0.975, events + 1), rel=0.02)


@given(st.floats(-3, 3), st.floats(0, 1), st.floats(0.01, 1), st.floats(0.01, 1))
def test_a_p_value_agrees_with_its_interval(value, se, down, up):
    estimate = Estimate(value, se, 20, (down, up))
    assert (estimate.p_value >= 0.05) == covers(estimate, 0)


def test_a_ratios_error_matches_its_spread():
    rng, units, ratios = np.random.default_rng(0), np.arange(300), []
    for _ in range(600):
        bottom = 1 + rng.normal(size=300)
        ratios.append(ratio(*(Estimate.from_scores(x, units) for x in (2 * bottom + rng.normal(size=300), bottom))))
    assert np.mean([each.se for each in ratios]) == pytest.approx(np.std([each.value for each in ratios]), rel=0.1)


def test_a_weighted_sum_has_the_error_of_the_combined_scores():
    first, second = np.random.default_rng(0).normal(size=(2, 50)).cumsum(axis=0)
    combined = weighted_sum([Estimate.from_scores(first), Estimate.from_scores(second)], [2.0, -3.0])
    assert combined.interval() == pytest.approx(Estimate.from_scores(2 * first - 3 * second).interval())


def test_a_negative_weight_mirrors_an_asymmetric_interval():
    estimate = Estimate(1.0, 0.1, 20, (0.0, 0.5))
    low, high = estimate.interval()
    assert weighted_sum([estimate], [2.0]).interval() == pytest.approx((2 * low, 2 * high))
    assert weighted_sum([estimate], [-2.0]).interval() == pytest.approx((-2 * high, -2 * low))


def test_bands_widen_for_independent_estimates_and_not_for_copies():
    rng, units = np.random.default_rng(0), np.arange(20_000)
    apart = [Estimate.from_scores(rng.normal(size=len(units)), units) for _ in range(8)]
    assert simultaneous_level(apart) == pytest.approx(0.95 ** (1 / 8), abs=7e-4)
    assert simultaneous_level(apart[:1] * 8) == pytest.approx(0.95, abs=4e-3)


def test_bands_hold_jointly_with_few_clusters():
    rng, cluster, together, singly = np.random.default_rng(0), np.arange(100) // 4, [], []
    for _ in range(700):
        scores = rng.normal(size=(6, 100)) + rng.normal(size=100) + rng.normal(size=(6, 25))[:, cluster]
        estimates = [Estimate.from_scores(row, cluster) for row in scores]
        together.append(all(row["band_low"] <= 0 <= row["band_high"] for row in multiplicity_columns(estimates)))
        singly.append(all(covers(estimate, 0) for estimate in estimates))
    assert np.mean(singly) < 0.85 < 0.93 < np.mean(together) < 0.975


def test_bands_allow_for_skewed_clusters():
    rng, units, ours, plain = np.random.default_rng(0), np.arange(40), [], []
    for _ in range(500):
        estimates = [Estimate.from_scores(row, units) for row in rng.gamma(3, size=(6, 40)) - 3]
        level = simultaneous_level(estimates)
        ours.append(all(row["band_low"] <= 0 <= row["band_high"] for row in multiplicity_columns(estimates)))
        plain.append(all(e.interval(level)[0] <= 0 <= e.interval(level)[1] for e in estimates))
    assert np.mean(plain) + 0.01 < np.mean(ours) > 0.93


def test_holm_matches_a_worked_example_and_skips_missing_values():
    adjusted = holm(np.array([0.01, 0.04, np.nan, 0.03, 0.005]))
    np.testing.assert_allclose(adjusted, [0.03, 0.06, np.nan, 0.06, 0.02])


@given(st.lists(st.floats(0, 1), min_size=1, max_size=12))
def test_benjamini_hochberg_matches_scipy(p_values):
    adjusted = benjamini_hochberg(np.array([*p_values, np.nan]))
    np.testing.assert_allclose(adjusted, [*stats.false_discovery_control(p_values), np.nan], atol=1e-12)


@pytest.mark.parametrize("kind", LIMITS)
def test_bounds_hold_where_the_normal_interval_fails(kind):
    """Almost every score is 0.5, and the mean is lower only because of zeros too rare for most samples to show."""
    rng, cluster, ours, normal = np.random.default_rng(0), np.arange(120) // 2, [], []
    for _ in range(300):
        scores = 0.5 * (rng.random(60) > 0.02)[cluster] * rng.uniform(0.99, 1.01, 120)
        ours.append(LIMITS[kind](*ScoreSums.of(scores, cluster).cluster_totals(), 1.0, 0.025))
        normal.append(Estimate.from_scores(scores, cluster).interval()[0])
    assert np.mean(np.array(normal) > 0.49) > 0.2
    assert np.mean(np.array(ours) > 0.49) <= 0.025
    assert np.median(ours) > 0.15


@pytest.mark.parametrize("kind", LIMITS)
def test_bounds_close_in_on_the_mean_of_unbounded_scores(kind):
    scores = np.random.default_rng(0).exponential(0.5, 40_000)
    assert 0.48 < LIMITS[kind](scores, np.ones(len(scores)), 1.0, 0.025) < 0.5
