import itertools

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize

import ope
import policies
import sim
from ope.policy import Never
from policies.planning.agreement import Agreement


def rules(*texts):
    return {text: policies.rule(text) for text in texts}


def pilot_of(steps=3, episodes=200, **columns):
    rows = pd.DataFrame(itertools.product(range(episodes), range(steps)), columns=["episode", "step"])
    arms = np.random.default_rng(0).integers(2, size=len(rows))
    return ope.read_log(rows.assign(propensity=0.5, assigned=arms, outcome=1.0, **columns))


def test_without_a_pilot_the_shares_minimise_the_total_variance():
    found = policies.design(rules(*(f"step == {k}" for k in range(5))), explore=0)
    best = minimize(lambda share: 5 / share[0] + 25 / (1 - share[0]), [0.5], bounds=[(0.01, 0.99)]).x[0]
    assert list(found.shares.values()) == pytest.approx([best, *[(1 - best) / 5] * 5], abs=1e-4)


@pytest.mark.parametrize(
    ("candidates", "baseline", "names"),
    [
        (rules("always"), None, ["never", "always"]),
        (rules("always"), policies.rule("step > 1"), ["baseline", "always"]),
        ({"off": policies.rule("never"), **rules("always")}, Never(), ["off", "always"]),
        ({"never": policies.rule("always")}, None, ["never 2", "never"]),
        (rules("never"), None, ["never"]),
    ],
)
def test_the_baseline_is_a_regime_exactly_once(candidates, baseline, names):
    found = policies.design(candidates, baseline, explore=0)
    assert list(found.regimes) == names
    assert list(map(str, found.regimes.values())).count(str(baseline or "never")) == 1
    assert all(found.regimes[name] is policy for name, policy in candidates.items())


def test_a_policy_with_two_names_gets_one_share_and_no_name_is_overwritten():
    found = policies.design({"a": policies.rule("always"), "random 0.5": policies.rule("always")})
    assert [found.shares[name] for name in ("never", "a", "random 0.5")] == pytest.approx([0.35, 0.175, 0.175])
    assert str(found.regimes["random 0.5 2"]) == "random 0.5"


class ThirdArm:
    features = ()

    def probabilities(self, features):
        return np.tile([0, 0, 0, 1.0], (len(features), 1))


def test_exploration_covers_every_arm_of_the_candidates_and_of_the_pilot():
    for candidates, pilot, arms in (
        (rules("2 if step > 1 else 0"), None, 3),
        (rules("2 if step > 1 else 0"), pilot_of(), 3),
        ({"mine": ThirdArm()}, None, 4),
        (rules("always"), sim.simulate("phone", 60), 3),
    ):
        found = policies.design(candidates, pilot=pilot, explore=0.2)
        exploring = [name for name in found.regimes if name.startswith("random")]
        table = np.vstack([found.regimes[name].probabilities(pd.DataFrame(index=[0])) for name in exploring])
        assert (table.shape[1], table.min() > 0) == (arms, True)
        assert (1 - table[:, 0]).tolist() == pytest.approx([0.25, 0.5, 0.75])
        assert sum(found.shares[name] for name in exploring) == pytest.approx(0.2)


def exact_variances(tables, shares, n_targets):
    """Return the variance of each gain's weight, from each policy's probability of a review at each of three steps."""
    paths = np.array(list(itertools.product([0, 1], repeat=3)))
    likelihood = np.array([np.where(paths, table, 1 - np.array(table)).prod(axis=1) for table in tables])
    return ((likelihood[1:n_targets] - likelihood[0]) ** 2 / (shares @ likelihood)).sum(axis=1)


def test_agreement_gives_the_exact_variance_of_mixture_weights():
    named = list(rules("never", "step >= 1", "random 0.3", "random 0.5").items())
    shares, tables = np.array([0.3, 0.2, 0.1, 0.4]), [[0] * 3, [0, 1, 1], [0.3] * 3, [0.5] * 3]
    agreement = Agreement.of(pilot_of(episodes=5000), named[:3], named[3:], None, 2)
    found, exact = agreement.squared_contrasts(shares).mean(axis=1), exact_variances(tables, shares, 3)
    assert found[0] == pytest.approx(exact[0])
    assert found[1] == pytest.approx(exact[1], rel=0.03)  # a stochastic target's paths are sampled


def test_with_a_pilot_the_shares_minimise_the_variance_of_mixture_weights():
    found = policies.design(rules("always", "step == 0"), pilot=pilot_of(), explore=0.3)
    tables = [[0] * 3, [1] * 3, [1, 0, 0], [0.25] * 3, [0.5] * 3, [0.75] * 3]

    def total(two):
        return exact_variances(tables, np.r_[0.7 - two.sum(), two, 0.1, 0.1, 0.1], 3).sum()

    best = minimize(total, [0.2, 0.2], method="Nelder-Mead").x
    assert [found.shares["always"], found.shares["step == 0"]] == pytest.approx(best, abs=1e-3)


def test_policies_that_agree_on_the_objections_pool_their_shares_down_to_a_floor():
    candidates = rules("step == 0", "step <= 1", "step == 2")
    pilot = pilot_of(shadow_verdict=["block", "approve", "approve"] * 200)
    shares = policies.design(candidates, pilot=pilot, explore=0).shares
    # The first two act alike, and the third acts like the baseline. So two groups are compared, twice.
    assert shares["step == 0"] + shares["step <= 1"] == pytest.approx(0.5, abs=0.01)
    rare = pilot_of(flag=np.arange(600) < 3)
    shares = policies.design(rules("always", "flag == 1"), pilot=rare, explore=0).shares
    assert 1 / 6 <= shares["flag == 1"] < 0.2 < 0.45 < shares["always"]


def test_a_pilot_with_regimes_gives_about_the_same_shares():
    candidates = {name: policies.rule(text) for name, text in sim.load_world("retail").candidates.items()}
    first = policies.design(candidates, pilot=sim.simulate("retail", 1000))
    second = policies.design(candidates, pilot=sim.simulate("retail", 1000, design=first))
    assert second.shares == pytest.approx(first.shares, abs=0.025)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"candidates": {}}, "one or more"),
        ({"candidates": {"a": "always"}}, "not a policy"),
        ({"candidates": rules("logged")}, "cannot be 'logged'"),
        ({"baseline": "never"}, "not a policy"),
        ({"explore": 1}, "below 1"),
        ({"explore": float("nan")}, "below 1"),
        ({"explore": "0.3"}, "below 1"),
        ({"pilot": "log.csv"}, "read_log"),
        ({"candidates": rules("size > 1"), "pilot": pilot_of()}, "no feature 'size'"),
    ],
)
def test_a_bad_request_for_a_design_is_explained(arguments, message):
    with pytest.raises(ValueError, match=message):
        policies.design(**{"candidates": rules("always")} | arguments)
