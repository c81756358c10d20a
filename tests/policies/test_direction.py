"""Every function gives mirrored results for an outcome Y, and for 1 - Y declared lower-is-better."""

import numpy as np
import pandas as pd
import pytest

import ope
import policies
import sim
from benchmarks.decisions import split_log
from policies.planning.plan import plan_from
from tests.helpers import warns

RISKY, NEVER = policies.rule("risk > 0.5"), {"never": policies.rule("never")}
CANDIDATES = {"always": "always", "risky": "risk > 0.5", "cuts": "tool == 'cut' and risk < 0.25"}

# The fitted outcome models of Y and 1 - Y mirror each other only approximately. Standard errors here are about 0.03.
TOLERANCE = 0.004

pytestmark = pytest.mark.usefixtures("quiet")


def flip(rows):
    return rows.assign(outcome=1 - rows["outcome"])


def mirror(log):
    return ope.read_log(flip(log.to_frame()), lower_is_better=["outcome"])


def assert_mirrored(higher, lower, same=(), tolerance=TOLERANCE):
    higher, lower = higher.to_frame(), lower.to_frame()
    assert (set(higher["better"]), set(lower["better"])) == ({"higher"}, {"lower"})
    for prefix in ("", "net_") if "net_gain" in higher else ("",):
        gain, low, high = (prefix + name for name in ("gain", "low", "high"))
        np.testing.assert_allclose(lower[[gain, low, high]], -higher[[gain, high, low]], atol=tolerance)
    pd.testing.assert_frame_equal(lower[list(same)], higher[list(same)], atol=TOLERANCE)


@pytest.fixture(scope="module")
def log():
    return ope.read_log(sim.simulate("tabular", 1600, seed=1).to_frame())


@pytest.fixture(scope="module")
def mirrored(log):
    return mirror(log)


@pytest.mark.parametrize(
    "options", [{"cost": 0.02}, {"budget": 1.0, "holdout": 0.5}, {"most_harm": 0.2, "cost": 0.01}], ids=str
)
def test_training_minimises(log, mirrored, options):
    higher, lower = policies.train(log, **options), policies.train(mirrored, **options)
    assert (higher.lower_is_better, lower.lower_is_better) == (False, True)
    assert lower.held_out.gain < 0 < lower.held_out.reviews
    # Where two trees nearly tie, one fold of the cross-fitting may pick the other.
    assert_mirrored(higher, lower, same=["trusted"], tolerance=0.01)
    assert lower.held_out.reviews == pytest.approx(higher.held_out.reviews, rel=0.05)
    # Two trees that act alike may order their splits differently, so this compares decisions rather than text.
    rows = log.eligible_covariates
    np.testing.assert_allclose(lower.probabilities(rows), higher.probabilities(rows), atol=0.001)


def test_a_cap_is_stated_in_the_outcomes_own_sign(log, mirrored):
    limit = ope.evaluate(log, NEVER).value("never").value + 0.02
    higher = policies.train(log, cost=0.3, at_least={"outcome": limit})
    lower = policies.train(mirrored, cost=0.3, at_most={"outcome": 1 - limit})
    assert str(lower) == str(higher) != "never"


def test_the_frontier_is_mirrored(log, mirrored):
    higher, lower = (policies.frontier(each, cost=0.02, depth=1) for each in (log, mirrored))
    assert_mirrored(higher, lower, same=["rule", "reviews", "price", "diagnostics"])


def select(log, **terms):
    plan = plan_from({"candidates": CANDIDATES} | terms)
    return policies.select(log, plan, registered=plan.digest)


@pytest.mark.parametrize("terms", [{}, {"utility": {"outcome": 1.0}}], ids=["default", "default written out"])
def test_the_default_utility_follows_the_declared_direction(log, mirrored, terms):
    higher, lower = select(log, **terms), select(mirrored, **terms)
    assert lower.choice == higher.choice == "risky"
    assert_mirrored(higher, lower, same=["policy", "utility", "band_low", "band_high", "chosen"])


def test_explicit_weights_are_used_as_given(log, mirrored):
    higher = select(log, utility={"outcome": 1.0, "reviews": -0.025}).to_frame()
    lower = select(mirrored, utility={"outcome": -1.0, "reviews": -0.025}).to_frame()
    pd.testing.assert_frame_equal(lower, higher, atol=TOLERANCE)
    with warns("direction_conflict"):
        assert select(mirrored, utility={"outcome": 2.0}).choice is None


def test_least_completion_is_refused_for_an_outcome_that_should_fall(mirrored):
    with pytest.raises(ope.InputError, match="most_value"):
        select(mirrored, least_completion=0.5)


@pytest.mark.parametrize("design", ["randomized", "A/B"])
def test_confirming_on_a_log_is_mirrored(log, design):
    log = log if design == "randomized" else split_log("tabular", RISKY, 1600, 1)
    higher = policies.confirm(RISKY, log, cost=0.01)
    undeclared = ope.read_log(flip(log.to_frame()))
    assert (higher.verdict, policies.confirm(RISKY, undeclared).stop) == ("confirmed", "harm")
    for lower in (
        policies.confirm(RISKY, mirror(log), cost=0.01),
        policies.confirm(RISKY, undeclared, cost=0.01, lower_is_better="outcome"),
    ):
        assert_mirrored(higher, lower, same=["verdict", "stop", "trusted"])


def rollout(policy):
    return sim.rollout("tabular", policy, 600, seed=3)


@pytest.mark.parametrize(
    ("options", "verdict", "stop"),
    [
        ({"cost": 0.01}, "confirmed", "success"),
        ({"cost": 0.5}, "refuted", "futility"),
        ({"cost": 0.085, "least_gain": 0.1}, "undecided", "futility"),
    ],
)
def test_confirming_on_rollouts_is_mirrored(options, verdict, stop):
    higher = policies.confirm(RISKY, rollout, against=NEVER, **options)
    lower = policies.confirm(RISKY, lambda p: flip(rollout(p)), against=NEVER, lower_is_better=["outcome"], **options)
    assert (lower.verdict, lower.stop) == (verdict, stop)
    assert_mirrored(higher, lower, same=["verdict", "stop"])


def test_a_guard_follows_its_own_direction(log):
    def with_incidents(rows):
        return rows.assign(outcome_incident=1 - rows["outcome"])

    for episodes in (ope.read_log(with_incidents(log.to_frame())), lambda policy: with_incidents(rollout(policy))):
        options = {"against": NEVER, "guards": ["incident"]}
        assert policies.confirm(RISKY, episodes, **options).stop == "harm"
        assert policies.confirm(RISKY, episodes, **options, lower_is_better=["incident"]).stop == "success"
        with pytest.raises(ope.InputError, match="incidnet"):
            policies.confirm(RISKY, episodes, **options, lower_is_better=["incidnet"])


def test_a_saved_router_carries_its_direction_to_confirm(log, mirrored, tmp_path):
    policies.train(mirrored, cost=0.02, holdout=0).save(tmp_path / "router.json")
    router = policies.load(tmp_path / "router.json")
    result = policies.confirm(router, lambda policy: flip(rollout(policy)), against=NEVER)
    assert (router.lower_is_better, result.verdict, result.table.loc[0, "better"]) == (True, "confirmed", "lower")
    with warns("direction_conflict"):
        policies.confirm(policies.train(log, holdout=0), rollout, against=NEVER, lower_is_better=["outcome"])


def test_sizing_is_the_same_in_either_direction(log, mirrored):
    plan = plan_from({"candidates": {"always": "always"}})
    higher, lower = (policies.size_trial(each, plan, 0.05) for each in (log, mirrored))
    assert lower.table.loc[0, "episodes"] == pytest.approx(higher.table.loc[0, "episodes"], rel=0.01)
    assert lower.baseline_value == pytest.approx(1 - higher.baseline_value, abs=TOLERANCE)
    by_rates = policies.size_trial(policies.BaseRates(0.3, 2), plan, 0.05, lower_is_better="outcome")
    assert [each.table.loc[0, "better"] for each in (higher, lower, by_rates)] == ["higher", "lower", "lower"]
