"""An outcome of which less is better. Minimising failure must mirror maximising success."""

from dataclasses import replace

import pytest

import sim
from ope.log.outcomes import Outcome
from policies import rule

WORLD = replace(sim.load_world("tabular"), outcomes={"failed": "not passed"})
LOWER, ASSUMED_HIGHER = (Outcome("outcome_failed", lower).direction_note for lower in (True, False))


def test_rescue_and_harm_of_a_policy_follow_the_direction_and_gains_keep_their_sign():
    def truth(**options):
        return sim.truth(WORLD, {"always": rule("always")}, episodes=2000, outcomes=["success", "failed"], **options)

    declared, assumed = truth(lower_is_better=["failed"]), truth()
    success, failure = declared.table.to_dict("records")
    assert success["rescue"] > success["harm"] > 0
    assert (failure["rescue"], failure["harm"]) == (success["rescue"], success["harm"])
    assert failure["gain"] == pytest.approx(-success["gain"])
    assert assumed.table.loc[1, ["rescue", "harm"]].tolist() == [success["harm"], success["rescue"]]
    assert (LOWER in declared.notes, ASSUMED_HIGHER in assumed.notes) == (True, True)


def test_rescue_and_harm_of_one_review_follow_the_direction():
    success = sim.true_effects(WORLD, episodes=500).table.iloc[0]
    result = sim.true_effects(WORLD, episodes=500, outcome="failed", lower_is_better="outcome_failed")
    failure = result.table.iloc[0]
    assert success["rescue"] > success["harm"] > 0
    assert (failure["rescue"], failure["harm"]) == (success["rescue"], success["harm"])
    assert failure["effect"] == pytest.approx(-success["effect"])
    assert LOWER in result.notes


def test_the_proximal_result_has_its_own_direction():
    plain, declared = (
        sim.true_effects(WORLD, estimand="proximal", episodes=500, lower_is_better=names) for names in ((), "outcome")
    )
    assert declared.table.equals(plain.table)


def test_the_router_that_minimises_failure_is_the_one_that_maximises_success():
    best = str(sim.best_router(WORLD, 0.02))
    assert str(sim.best_router(WORLD, 0.02, outcome="failed", lower_is_better=["failed"])) == best
    assert str(sim.best_router(WORLD, 0.02, outcome="failed")) != best


def test_a_misspelt_direction_is_refused():
    with pytest.raises(sim.WorldError, match="Did you mean 'failed'"):
        sim.best_router(WORLD, lower_is_better=["faild"])
