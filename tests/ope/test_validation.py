import numpy as np
import pandas as pd
import pytest

import ope
import policies
from tests.generators import helpdesk
from tests.helpers import warns


def frame(**changes):
    columns = {"episode": ["a", "a", "b"], "step": [1, 2, 1], "assigned": [0, 1, 1], "propensity": 0.5, "outcome": 1}
    return pd.DataFrame({name: values for name, values in (columns | changes).items() if values is not None})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"propensity": [0.5, None, 0.5]}, "data row 2, episode 'a': propensity is empty.*never assumed"),
        ({"propensity": [0.5, -0.69, 0.5]}, "data row 2, episode 'a'.*logarithm"),
        ({"propensity": [0.5, 50, 0.5]}, "data row 2, episode 'a'.*percentage"),
        ({"propensity": [0.5, 0, 0.5]}, "data row 2, episode 'a': arm 1 was drawn.*is 0"),
        ({"propensity": [1, 0.5, 0.5]}, "data row 1.*arm 0 was drawn"),
        ({"propensity": None}, "no 'propensity' column.*--map"),
        ({"pscore": [0.5, 0.5, 0.2]}, "data row 3.*pscore is '0.2'"),
        ({"propensity": None, "propensity_0": 0.5, "propensity_1": 0.3}, "add up to 0.8"),
        ({"propensity": None, "propensity_1": 0.5, "propensity_2": 0.5}, "numbered from propensity_0"),
        ({"assigned": [0, 2, 1]}, "data row 2.*arms 0 to 1 only"),
        ({"assigned": [0, 0.5, 1]}, "not an arm number"),
        ({"assigned": [0, None, 1]}, "assigned is empty"),
        ({"assigned": ["no", "review", "no"]}, "assigned is 'review'"),
        ({"eligible": [1, None, 1]}, "eligible is empty"),
        ({"episode": ["a", None, "b"]}, "data row 2: episode is empty"),
        ({"step": [1, 1, 1]}, "data row 2.*duplicate of data row 1"),
        ({"step": None}, "no 'step' column"),
        ({"outcome": [0, 1, 1]}, "data row 2.*another row.*--map THEIRS=reward"),
        ({"outcome": [1, 1, "pass"]}, "data row 3.*not a number"),
        ({"outcome": [1, 1, np.inf]}, "data row 3.*not a number"),
        ({"task": ["x", "y", "x"]}, "An episode has one task"),
        ({"task": ["x", "x", None]}, "data row 3.*task is empty"),
    ],
)
def test_bad_rows_are_refused_with_place_cause_and_fix(changes, message):
    with pytest.raises(ope.LogError, match=message):
        ope.read_log(frame(**changes))


def test_the_three_ways_to_log_probabilities_agree():
    expected = [[0.7, 0.3]] * 3
    for changes in (
        {"propensity": 0.3},
        {"propensity": None, "pscore": [0.7, 0.3, 0.3]},
        {"propensity": None, "propensity_0": 0.7, "propensity_1": 0.3},
    ):
        np.testing.assert_allclose(ope.read_log(frame(**changes)).propensity, expected)


def test_only_columns_without_a_role_are_features():
    after = dict.fromkeys(["outcome_score", "reward", "proximal_x", "cost_usd", "post_x", "executed"], 1)
    log = ope.read_log(frame(**after, verdict="approve", shadow_verdict="approve", phase="p", task="t", colour="red"))
    assert log.features == ("colour",)


def test_rewards_add_up_and_a_missing_one_makes_the_outcome_missing():
    log = ope.read_log(frame(outcome=None, reward=[0.25, 1.0, None]))
    np.testing.assert_array_equal(log.outcomes("outcome"), [1.25, np.nan])


def test_phases_are_pooled_only_on_request(quiet):
    rows = helpdesk(200, 0).assign(phase=lambda rows: np.where(rows["episode"] < 50, "pilot", "main"))
    assert ope.check(ope.read_log(rows)).to_frame().loc[0, "phases"] == 2
    with pytest.raises(ope.LogError, match=r"2 phases.*--phase all"):
        ope.effects(ope.read_log(rows))
    assert ope.read_log(rows, phase="pilot").n_episodes == 50
    assert ope.effects(ope.read_log(rows, phase="all")).to_frame().loc[0, "n"] == rows["eligible"].sum()


LEAKS = {
    "total_steps": lambda rows: rows.groupby("episode")["step"].transform("size"),
    "tool_result": lambda rows: np.where(rows["verdict"] == "block", "withheld", "ok"),
    "review_seconds": lambda rows: np.where(rows["assigned"] == 1, 3.0, np.nan),
    "next_arm": lambda rows: rows.groupby("episode")["assigned"].shift(-1).fillna(0),
}


@pytest.mark.parametrize("name", LEAKS)
def test_a_column_that_leaks_the_draw_is_left_out(name):
    rows = helpdesk(30_000 if name == "total_steps" else 1000, 2)
    with warns("leakage") as given:
        log = ope.read_log(rows.assign(**{name: LEAKS[name](rows)}))
    assert repr(name) in str(given[0])
    assert log.features == ("kind", "reviews", "size", "stops")
    with pytest.raises(ope.LogError, match=name) as error:
        ope.effects(log, by=name)
    assert log.left_out[name] in str(error.value)


def test_a_copy_of_the_outcome_is_left_out_even_if_review_does_nothing():
    rows = helpdesk(300, 0, power=0)
    with warns("leakage"):
        assert "score" not in ope.read_log(rows.assign(score=100 * rows["outcome"])).features


def test_ordinary_logs_raise_no_alarm():
    for seed in range(25):
        rows = helpdesk(400, seed)
        assert ope.read_log(rows.assign(id=[f"call {k}" for k in rows.index])).warnings == ()


def test_the_probability_of_the_drawn_arm_is_not_taken_for_the_propensity():
    assigned = np.random.default_rng(0).random(500) < 0.3
    rows = pd.DataFrame({"episode": range(500), "assigned": assigned, "propensity": np.where(assigned, 0.3, 0.7)})
    with warns("propensity_mismatch") as given:
        ope.read_log(rows)
    assert "pscore" in str(given[0])


def test_a_word_among_numbers_is_pointed_out():
    rows = helpdesk(50, 0).astype({"size": object})
    rows.loc[3, "size"] = "#DIV/0!"
    with warns("mixed_column") as given:
        ope.read_log(rows)
    assert "data row 4" in str(given[0])


@pytest.mark.parametrize("other", ["Look up", "look\xa0up"])
def test_two_spellings_of_one_value_are_pointed_out(other):
    rows = helpdesk(50, 0).assign(action="look up")
    rows.loc[3, "action"] = other
    with warns("similar_spellings") as given:
        assert ope.read_log(rows).rows["action"].nunique() == 2
    assert all(part in str(given[0]) for part in ("'look up'", "action"))


def test_an_arm_that_pscore_never_shows_is_impossible():
    arm = np.random.default_rng(0).integers(1, 3, 400)
    with warns("arm_never_drawn"):
        log = ope.read_log(pd.DataFrame({"episode": range(400), "assigned": arm, "pscore": 0.5, "outcome": arm % 2}))
    with warns("baseline_unsupported"):
        row = ope.evaluate(log, {"first": policies.rule("always")}).to_frame().iloc[0]
    assert np.isnan(row["gain"])
    assert row["value"] == pytest.approx(1, abs=0.05)
