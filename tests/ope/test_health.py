"""What `check` reports about a trial."""

import numpy as np
import pytest

import ope
from tests.generators import helpdesk


def check(rows):
    return ope.check(ope.read_log(rows)).to_frame().iloc[0]


def test_a_sound_trial_is_described_as_it_is():
    rows = helpdesk(1000, 0, tasks=50)
    eligible, row = rows[rows["eligible"]], check(rows)
    assert row[["episodes", "rows", "tasks", "missing_outcomes", "fidelity"]].tolist() == [1000, len(rows), 50, 0, 1]
    assert row["eligible_share"] == pytest.approx(len(eligible) / len(rows))
    assert row["assignment_rate"] == pytest.approx(eligible["assigned"].mean())
    assert row["mean_propensity"] == pytest.approx(eligible["propensity"].mean())
    # The logging policy favours large writes, so only a weighted comparison finds the arms balanced.
    assert max(abs(row["assignment_z"]), row["max_imbalance_z"]) < 3.5


def test_draws_that_do_not_follow_their_propensities_are_detected(quiet):
    rows = helpdesk(2000, 0)
    assert check(rows.assign(propensity=0.3))["assignment_z"] > 10
    health = ope.check(ope.read_log(rows.assign(propensity=rows.loc[rows["eligible"], "assigned"].mean())))
    assert health.balance.set_index("feature")["z"].abs().idxmax() == "kind = look up"


def test_fidelity_comes_from_the_executed_arm_or_else_from_verdicts():
    rows = helpdesk(500, 0, shadow=False)
    lost = (rows["assigned"] == 1) & (rows["episode"] % 4 == 0)
    share = lost.sum() / rows["assigned"].sum()
    by_arm = ope.check(ope.read_log(rows.assign(executed=rows["assigned"] * ~lost))).arms
    assert by_arm["fidelity"].tolist() == pytest.approx([1, 1 - share])
    timed_out = rows.assign(verdict=rows["verdict"].mask(lost, "timeout"))
    assert check(timed_out)["fidelity"] == pytest.approx(1 - share)
    assert check(timed_out.assign(executed=rows["verdict"] != "block"))["fidelity"] == pytest.approx(1 - share)
    assert np.isnan(check(rows.drop(columns="verdict"))["fidelity"])
