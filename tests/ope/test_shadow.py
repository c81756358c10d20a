"""Each rule that keeps the shadow shortcut from biasing an estimate."""

import numpy as np
import pandas as pd
import pytest

import ope
from policies import rule
from tests.generators import helpdesk, helpdesk_truth, never

ALWAYS = {"always": rule("always")}


def assert_falls_back(rows, reason):
    log = ope.read_log(rows)
    with pytest.warns(ope.LogWarning, match=f"shadow verdicts are not used.*{reason}"):
        result = ope.evaluate(log, ALWAYS).to_frame()
    pd.testing.assert_frame_equal(result, ope.evaluate(log, ALWAYS, shadow="off").to_frame())
    return result.iloc[0]


@pytest.fixture
def rows():
    return helpdesk(4000, 5)


def test_approvals_that_change_the_outcome_are_caught():
    row = assert_falls_back(helpdesk(8000, 0, approval_effect=-0.1), "approved reviews change outcome")
    values = [helpdesk_truth(decide, approval_effect=-0.1)[0] for decide in (lambda f: ~never(f), never)]
    assert abs(row["gain"] - (values[0] - values[1])) < 3.5 * row["se"]


def test_verdicts_on_reviewed_rows_only_are_not_used(rows):
    assert_falls_back(rows.assign(shadow_verdict=rows["verdict"]), "need a shadow_verdict have none")


def test_a_more_lenient_shadow_reviewer_is_caught(rows):
    lenient = (rows["assigned"] == 0) & (rows["episode"] % 3 == 0)
    assert_falls_back(rows.assign(shadow_verdict=rows["shadow_verdict"].mask(lenient, "approve")), "of control rows")


def test_a_review_cost_inside_the_reward_needs_full_weights(rows):
    last = ~rows["episode"].duplicated(keep="last")
    priced = rows.assign(reward=rows["outcome"] * last - 0.01 * rows["assigned"]).drop(columns="outcome")
    assert_falls_back(priced, "the reward of their own row")


def test_a_budget_in_the_trials_eligibility_needs_full_weights(rows, quiet):
    spent = rows["reviews"] >= 2
    assert_falls_back(rows.assign(eligible=rows["eligible"] & ~spent, assigned=rows["assigned"] * ~spent), "eligible")
    assert_falls_back(rows[~spent], "eligible")


def test_approvals_spelled_another_way_are_pointed_out(rows):
    assert_falls_back(rows.replace("approve", "fine"), "none of them is 'approve'")


def test_the_real_verdict_fills_an_empty_shadow_one_and_may_not_contradict_it(rows):
    reviewed = rows["assigned"] == 1
    logs = (ope.read_log(each) for each in (rows, rows.assign(shadow_verdict=rows["shadow_verdict"].mask(reviewed))))
    pd.testing.assert_frame_equal(*(ope.evaluate(log, ALWAYS).to_frame() for log in logs))
    assert_falls_back(
        rows.assign(verdict=rows["verdict"].mask(reviewed & (rows["episode"] < 9), "timeout")), "contradicts"
    )


def test_objections_worded_differently_in_shadow_do_not_give_the_arm_away(rows):
    reworded = rows["shadow_verdict"].mask((rows["assigned"] == 0) & (rows["shadow_verdict"] == "block"), "object")
    for estimator in ("dr", "snmm"):
        ours, clean = (
            ope.evaluate(ope.read_log(each), ALWAYS, estimator=estimator).to_frame().iloc[0]
            for each in (rows.assign(shadow_verdict=reworded), rows)
        )
        assert ours["shadow"]
        assert ours["gain"] == pytest.approx(clean["gain"], abs=0.3 * clean["se"])


def test_a_policy_that_reads_what_approvals_change_gets_full_weights(helpdesk_log):
    with pytest.warns(ope.LogWarning, match="'budget' reads 'reviews'.*shadow"):
        result = ope.evaluate(helpdesk_log, {"budget": rule("reviews < 1"), "safe": rule("stops < 1")}).to_frame()
    assert result["shadow"].tolist() == [False, True]
    value, reviews, _ = helpdesk_truth(lambda features: features["reviews"] < 1)
    assert abs(result.loc[0, "value"] - value) < 3.5 * result.loc[0, "value_se"]
    assert result.loc[0, "reviews"] == pytest.approx(reviews, abs=0.02)


def test_such_a_feature_can_be_declared(rows):
    with pytest.warns(ope.LogWarning, match="reads 'size'"):
        result = ope.evaluate(ope.read_log(rows, changed_by_approval=["size"]), {"p": rule("size > 0")})
    assert not result.to_frame().loc[0, "shadow"]


def test_the_sensitivity_range_grows_with_approved_reviews(helpdesk_log):
    result = ope.evaluate(helpdesk_log, {"few": rule("size > 2"), **ALWAYS})
    table = result.to_frame()
    extra = (table["shadow_high"] - table["shadow_low"]) - (table["high"] - table["low"])
    assert 0 < 10 * extra[0] < extra[1]
    assert any("conditional" in note for note in result.notes)


def test_if_everything_is_approved_no_policy_gains(rows, quiet):
    log = ope.read_log(helpdesk(500, 0, power=0).assign(shadow_verdict="approve").drop(columns="verdict"))
    for estimator in ("dr", "snmm", "tis"):
        row = ope.evaluate(log, ALWAYS, estimator=estimator).to_frame().iloc[0]
        assert (row["gain"], row["ess"]) == (0, 500)
        assert np.isnan(row["low"])  # no objection was seen, so the log cannot say what one would do
