"""Live trials that read the call's text, deploy a rule, explore on one side, and choose among named arms."""

import numpy as np
import pytest

import ope
import policies
import stepin
from tests.routing_logs import commands


def careful(request):
    return "block" if "-rf /" in request.call.arguments["command"] else "approve"


def run_commands(trial, count, seed):
    """Returns each command with its decision. An episode fails if a dangerous one runs."""
    rows, is_dangerous = commands(count, seed, kinds=[0], danger=0.1, length=4)
    decisions = []
    for _, own in rows.groupby("episode"):
        with trial.episode() as episode:
            decisions += [episode.decide(stepin.Call("bash", {"command": text})) for text in own["command"]]
            episode.finish(outcome=float(not any(decisions[k].call and is_dangerous[k] for k in own.index)))
    return rows.assign(dangerous=is_dangerous, propensity=[each.propensity for each in decisions])


@pytest.mark.parametrize("learner", ["tree", "lightgbm"])
def test_a_router_learns_from_the_stored_calls_and_decides_live_as_it_does_on_the_log(tmp_path, learner, quiet):
    with stepin.Trial(tmp_path / "first.db", careful, seed=0, shadow=True) as trial:
        run_commands(trial, 600, 0)
    router = policies.train(ope.read_log(tmp_path / "first.db"), learner, cost=0.1, holdout=0)
    router.save(tmp_path / "router.json")
    with stepin.Trial(tmp_path / "second.db", careful, router=tmp_path / "router.json", floor=0) as trial:
        live = run_commands(trial, 120, 1)
    assert (live["propensity"] == live["dangerous"]).mean() > 0.97
    rows = ope.read_log(tmp_path / "second.db").to_frame().sort_values(["post_started", "step"])
    assert router.probabilities(rows)[:, 1].tolist() == live["propensity"].tolist()


def test_the_call_is_plain_text_without_secrets_and_a_users_own_feature_keeps_its_name(tmp_path):
    calls = [stepin.Call("write", {"text": "a\nit's hunter2", "to": {"dirs": ["x", 1]}}), stepin.Call("ls")]
    seen = []
    with (
        stepin.Trial(
            tmp_path / "t.db", lambda request: seen.append(request) or "approve", 1.0, redact=["hunter2"]
        ) as trial,
        trial.episode() as episode,
    ):
        episode.decide(calls)
        episode.decide(calls[1], {"call": "mine"})
    first, second = ope.read_log(tmp_path / "t.db").to_frame()["call"]
    assert first.startswith("write(text='a\nit's ")
    assert first.endswith("', to={dirs=['x', 1]}); ls()")
    assert ("hunter2" in first, second, "call" in seen[0].features) == (False, "mine", False)


@pytest.mark.parametrize("floor", [[0, 0.2], {1: 0.2}])
def test_a_rule_is_deployed_as_text_and_only_safe_calls_are_explored(tmp_path, floor, quiet):
    with stepin.Trial(tmp_path / "t.db", careful, router="'-rf /' in call", floor=floor, seed=0) as trial:
        live = run_commands(trial, 400, 0)
    assert live["propensity"].tolist() == pytest.approx(np.where(live["dangerous"], 1, 0.2))
    assert str(policies.train(ope.read_log(tmp_path / "t.db"), cost=0.5, holdout=0)) == "'-rf /' in call"


def test_a_feature_is_derived_after_the_trial_as_it_would_have_been_live(tmp_path, quiet):
    def derive(request):
        return {"failed_before": sum(bool(turn.error) for turn in request.history), "asked": request.context}

    def play(name, **settings):
        with stepin.Trial(tmp_path / name, lambda _: "approve", **settings) as trial, trial.episode() as episode:
            decisions = [episode.decide(stepin.Call("look"), context="first")]
            decisions.append(episode.decide(stepin.Call("look"), context="second"))
            decisions[0].record(error=True)  # too late for the second call to know
            decisions.append(episode.decide(stepin.Call("look"), context="third"))
        return [each.propensity for each in decisions]

    play("plain.db")
    assert play("live.db", derive=derive, router="failed_before > 0", floor=0) == [0, 0, 1]
    for name in ("plain.db", "live.db"):
        rows = ope.read_log(tmp_path / name, derive=derive).to_frame()
        assert rows[["failed_before", "asked"]].to_numpy().tolist() == [[0, "first"], [0, "second"], [1, "third"]]


def route(trial, count):
    names = []
    for k in range(count):
        with trial.episode() as episode:
            names.append(episode.decide(stepin.Call("answer"), {"hard": k % 2}).arm_name)
            episode.finish(outcome=float(names[-1] == "large" or not k % 2))
    return names


def test_a_trial_routes_among_priced_models_with_no_reviewer(tmp_path, quiet):
    prices = {"small": 0.001, "medium": 0.004, "large": 0.02}
    with stepin.Trial(tmp_path / "t.db", arms=prices, seed=0) as trial:
        names = route(trial, 240)
    log = ope.read_log(tmp_path / "t.db")
    rows = log.to_frame().sort_values("post_started")
    assert (log.arms, rows["assigned"].tolist()) == (("small", "large", "medium"), names)
    assert rows["cost_price"].tolist() == list(map(prices.get, names))
    assert ope.check(log).table[["fidelity", "reviews_cancelled"]].to_numpy().tolist() == [[1, 0]]
    router = policies.train(log, utility={"outcome": 1, "price": -30}, holdout=0)
    with stepin.Trial(tmp_path / "next.db", router=router, floor=0) as trial:
        assert route(trial, 4) == ["small", "large"] * 2


def test_named_reviewers_keep_their_verdicts_and_propensities_under_regimes(tmp_path, quiet):
    reviewers, arms = [lambda _: "block", lambda _: "approve"], ["none", "strict", "lax"]
    with stepin.Trial(
        tmp_path / "t.db", reviewers, {"none": 0.5, "strict": 0.1, "lax": 0.4}, arms=arms, shadow=True
    ) as trial:
        route(trial, 6)
    columns = ["propensity_strict", "shadow_verdict_strict", "shadow_verdict_lax"]
    assert ope.read_log(tmp_path / "t.db").to_frame()[columns].drop_duplicates().to_numpy().tolist() == [
        [0.1, "block", "approve"]
    ]

    design = policies.design({"tiered": policies.rule("'strict' if hard else 'lax'")})
    with stepin.Trial(tmp_path / "regimes.db", reviewers, arms=arms, design=design, seed=0) as trial:
        route(trial, 40)
    rows = ope.read_log(tmp_path / "regimes.db").to_frame().query("regime == 'tiered'")
    assert rows["assigned"].tolist() == np.where(rows["hard"], "strict", "lax").tolist()


def test_a_named_rule_that_explored_on_one_side_can_be_learned_from(tmp_path, quiet):
    settings = {
        "arms": ["small", "medium", "large"],
        "router": "'large' if '-rf /' in call else 'small'",
        "floor": [0, 0.2, 0.2],
    }
    with stepin.Trial(tmp_path / "t.db", seed=0, **settings) as trial:
        live = run_commands(trial, 320, 0)
    rows = (log := ope.read_log(tmp_path / "t.db")).to_frame().sort_values(["post_started", "step"])
    assert (policies.train(log, cost=0.5, holdout=0).probabilities(rows)[:, 0] == ~live["dangerous"]).all()


def test_half_an_emoji_and_an_episode_with_no_decision_are_read(tmp_path, quiet):
    with stepin.Trial(tmp_path / "t.db", arms=["a", "b"], router="'b' if 'x' in call or 'x' in note else 'a'") as trial:
        with trial.episode() as episode:
            episode.finish(outcome=1)
        assert ope.read_log(tmp_path / "t.db").arms == ("a", "b")
        with trial.episode() as episode:
            episode.decide(stepin.Call("say", {"text": "x\ud83d"}), {"note": "\ud83d"})
    assert ope.read_log(tmp_path / "t.db").to_frame()["call"].dropna().tolist() == ["say(text='x?')"]


def test_another_phases_control_is_not_read_as_a_cancelled_review(tmp_path, quiet):
    for control in ("none", "off"):
        with stepin.Trial(tmp_path / "t.db", lambda _: "block", arms=[control, "strict"], seed=0) as trial:
            route(trial, 12)
    log = ope.read_log(tmp_path / "t.db", phase="all")
    assert (log.arms, ope.check(log).table["reviews_cancelled"].item()) == (("none", "off", "strict"), 0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"arms": ["a", "b"], "router": "'c' if x else 'a'"}, "no arm 'c'"),
        ({"reviewer": careful, "router": "'b'"}, r"arms=\[...\]"),
        ({"reviewer": careful, "router": "2 if x else 0"}, "no arm '2'"),
        ({"reviewer": careful, "router": "logged"}, "cannot decide new rows"),
        ({"reviewer": careful, "router": "write ="}, "is refused"),
        ({"reviewer": careful, "router": "always", "floor": [0.6, 0.6]}, "adding up to at most 1"),
        ({"reviewer": careful, "arms": ["a", "b", "c"]}, "1 reviewers"),
        ({"arms": ["a", "c", "b"], "router": "x > 1"}, "would mean other arms"),
        ({"reviewer": careful, "router": "x; with chance 0.5, instead: y"}, "saved file"),
        ({"arms": ["a", "a"]}, "different names"),
        ({"arms": ["a", "b"], "propensity": {"z": 1}}, "no arm 'z'"),
        ({"arms": {"a": 0, "b": -1}}, "0 or more"),
    ],
)
def test_a_mistake_is_refused_before_the_first_call(tmp_path, settings, message):
    with pytest.raises(ope.InputError, match=message):
        stepin.Trial(tmp_path / "t.db", **settings)
    assert not list(tmp_path.iterdir())
