import json

import numpy as np
import pandas as pd
import pytest

import ope
import policies
from policies.training import train_tree
from policies.tree import best_trees, fit_tree
from tests.generators import helpdesk, helpdesk_truth, never


def features(rows, seed=0):
    rng = np.random.default_rng(seed)
    colour = pd.Categorical(rng.choice(["red", "green", "blue", "it's"], rows))
    return pd.DataFrame({"colour": colour, "count": rng.integers(6, size=rows) * 1.0, "x": rng.random(rows)})


@pytest.mark.parametrize(
    "planted",
    [
        "never",
        "always",
        "count < 2",
        "x >= 0.5",
        "colour in ['blue', \"it's\"]",
        "colour == 'red' and count >= 3",
        "(count >= 3 and colour == 'red') or (count < 3 and x < 0.3)",
    ],
)
def test_a_planted_tree_is_recovered(planted):
    frame = features(4000)
    wanted = policies.rule(planted).probabilities(frame)[:, 1] == 1
    scores = np.where(wanted, 1.0, -1.0) + np.random.default_rng(1).normal(scale=0.7, size=len(frame))
    found = fit_tree(frame, scores[:, None], np.arange(len(frame)), depth=2)
    assert (found.arms(frame) == wanted).all()
    assert (policies.rule(str(found)).probabilities(frame)[:, 1] == wanted).all()


def test_a_planted_choice_among_arms_is_recovered():
    frame = features(4000)
    wanted = policies.rule("0 if count < 3 else 2 if colour == 'red' else 1").arms(frame)
    scores = np.where(wanted[:, None] == [1, 2], 1.0, -1.0) + np.random.default_rng(1).normal(size=(len(frame), 2))
    found = fit_tree(frame, scores, np.arange(len(frame)), depth=2)
    assert (policies.rule(str(found)).arms(frame) == wanted).all()


def test_missing_values_fall_on_the_side_that_the_rule_prints():
    frame = features(2000).assign(count=lambda frame: frame["count"].mask(frame["x"] < 0.2))[["count"]]
    wanted = ~(frame["count"] >= 2).to_numpy()
    found = best_trees(frame, np.where(wanted, 1.0, -1.0)[:, None], depth=1)[1]
    assert str(found) == "not (count >= 2)"


@pytest.fixture(scope="module")
def router(helpdesk_log):
    return policies.train(helpdesk_log, cost=0.02)


def test_the_router_beats_always_and_its_reported_gain_is_true(router):
    value, reviews, _ = helpdesk_truth(lambda f: router.probabilities(pd.DataFrame(f))[:, 1])
    baseline, always = helpdesk_truth(never)[0], helpdesk_truth(lambda f: ~never(f))
    assert value - 0.02 * reviews > always[0] - 0.02 * always[1] + 0.02
    assert abs(router.held_out.gain - (value - baseline)) < 3.5 * router.held_out.se
    assert router.held_out.net_gain == pytest.approx(router.held_out.gain - 0.02 * router.held_out.reviews)
    assert "reviews" not in router.features  # an approval changes it


def test_a_prohibitive_cost_gives_never(helpdesk_log):
    assert str(policies.train(helpdesk_log, cost=1.0, holdout=0)) == "never"


def test_held_out_tasks_have_no_say_in_the_rule(quiet):
    rows = helpdesk(1500, 0, tasks=100)
    first, unseen = train_tree(ope.read_log(rows), cost=0.02)
    held = rows["task"].astype(str).isin(unseen.rows["task"])
    assert held.sum() == len(unseen.rows)
    second = policies.train(
        ope.read_log(rows.assign(outcome=rows["outcome"].mask(held, 1 - rows["outcome"]))), cost=0.02
    )
    assert str(second) == str(first)
    assert second.held_out.gain == pytest.approx(-first.held_out.gain, abs=0.01)


def test_when_review_does_nothing_the_reported_gain_averages_zero(quiet):
    logs = (ope.read_log(helpdesk(300, seed, power=0).drop(columns=["reviews", "stops"])) for seed in range(40))
    gains = pd.Series([policies.train(log).held_out.gain for log in logs])
    assert abs(gains.mean()) < 3 * gains.sem()


def test_scoring_a_router_on_its_own_log_is_flagged(router, helpdesk_log):
    with pytest.warns(ope.LogWarning, match="trained on this log"):
        ope.evaluate(helpdesk_log, {"router": router})
    assert ope.evaluate(ope.read_log(helpdesk(2000, 9)), {"router": router}).to_frame().loc[0, "note"] == ""


def test_the_router_keeps_mandatory_reviews(quiet):
    rows = helpdesk(2000, 0, decide=lambda f: np.where(f["kind"] == "e-mail", 1.0, 0.5))
    router = policies.train(ope.read_log(rows), cost=1.0)
    assert str(router) == router.held_out.baseline == "kind == 'e-mail'"


def test_a_saved_router_comes_back_whole(router, tmp_path):
    router.save(tmp_path / "router.json")
    assert policies.load(tmp_path / "router.json") == router
    with pytest.raises(ope.InputError, match="already exists"):
        router.save(tmp_path / "router.json")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 2}, "Upgrade"),
        ({"format": "other"}, "not a whole stepin router"),
        ({"rule": 3}, "not a whole stepin router"),
        ({"held_out": {"gain": 1}}, "not a whole stepin router"),
        ({"rule": "open('x')"}, "refused"),
    ],
)
def test_a_damaged_router_is_refused(router, tmp_path, changes, message):
    path = tmp_path / "router.json"
    router.save(path)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(ope.PolicyError, match=f"router.json.*{message}"):
        policies.load(path)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"cost": -1}, "cost"), ({"cost": np.nan}, "cost"), ({"learner": "x"}, "learner"), ({"holdout": 1}, "holdout")],
)
def test_bad_settings_are_refused(helpdesk_log, options, message):
    with pytest.raises(ope.InputError, match=message):
        policies.train(helpdesk_log, **options)


def test_shadow_verdicts_that_the_whole_log_refutes_are_used_in_neither_half(quiet):
    log = ope.read_log(helpdesk(5000, 0, approval_effect=-0.06))
    half = log.select(log.by_episode("episode").isin(train_tree(log, cost=0.01)[1].rows["episode"]).to_numpy())
    always = {"always": policies.rule("always")}
    assert [ope.evaluate(part, always).to_frame().loc[0, "shadow"] for part in (log, half)] == [False, True]
    assert policies.train(log, cost=0.01) == policies.train(log, cost=0.01, shadow="off")
