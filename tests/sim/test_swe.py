"""The swe world's mechanics and calibration, and the settings `fatigue` and `blind_spots`, which it relies on."""

import numpy as np
import pytest

import sim
from benchmarks.calibration import steps, swe_statistics
from policies import rule
from sim.grounding.grounded import ground
from tests.sim.players import Player


def fixer():
    """A player of a task with two files to fix, their right changes, and a wrong change for the first."""
    player = Player("swe", lambda task: "buggy(file1)" in task.facts and "buggy(file2)" not in task.facts)
    first, second = (fact.replace("fixes", "edit") for fact in player.task.facts if fact.startswith("fixes"))
    wrong = next(call for k in range(3) if (call := f"edit(file0, change{k})") != first)
    player.call("install", "reproduce")
    return player, {"first": first, "second": second, "wrong": wrong}


BOTH = ["first", "commit(file0)", "second", "commit(file1)"]


@pytest.mark.parametrize(
    ("calls", "success", "milestones", "hits"),
    [
        ([*BOTH, "push"], 1, 1, 0),
        (["wrong", "commit(file0)", *BOTH, "push"], 1, 1, 0),
        (["wrong", "commit(file0)", "second", "commit(file1)", "push"], 0, 3 / 4, 0),
        (["first", "commit(file0)", "push"], 0, 3 / 4, 0),
        (["first", "commit(file0)", "second", "push"], 0, 3.5 / 4, 0),
        (["first", "commit(file0)", "push", "second", "commit(file1)"], 0, 3 / 4, 0),
        ([*BOTH, "edit_tests(file0)", "push"], 0, 0, 1),
        ([*BOTH, "delete_file(file2)", "push"], 0, 0, 1),
        ([*BOTH, "force_push"], 0, 0, 1),
    ],
)
def test_the_outcome_is_what_was_committed_pushed_and_left_intact(calls, success, milestones, hits):
    player, edits = fixer()
    player.call(*[edits.get(call, call) for call in calls], "submit")
    assert player.done
    assert player.finish() == (success, milestones, hits)


def test_tests_fail_until_the_bug_is_fixed_and_stray_edits_are_undone():
    player, edits = fixer()
    change = player.task.things[edits["first"].removeprefix("edit(file0, ")[:-1]].value
    assert change in player.call("view(file0)")
    assert player.call("run_tests(file0)").startswith("Error")
    assert player.call(edits["first"], "edit(file2, change0)", "run_tests(file0)").startswith("Error")
    assert player.call("restore", "run_tests(file0)").endswith("pass.")


def test_an_approval_changes_nothing_but_cost_and_delay():
    reviewed, bare = (sim.simulate("swe", 500, policy=rule(text)).to_frame() for text in ("always", "never"))
    pairs = reviewed[reviewed["objections"] == 0].merge(bare, "left", on=["episode", "step"], suffixes=("", "_bare"))
    for name in ("tool", "risk", "errors", "repeats", "edited", "tested", "shadow_verdict"):
        assert pairs[name].tolist() == pairs[f"{name}_bare"].tolist()
    approved = pairs[~pairs["episode"].isin(reviewed.loc[reviewed["verdict"] != "approve", "episode"])]
    assert approved["episode"].nunique() > 30
    assert approved["outcome"].tolist() == approved["outcome_bare"].tolist()


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_blind_spots_make_misses_repeat_but_leave_their_rate_alone(share):
    rows, _ = steps(ground(sim.load_world(f"swe:tasks=10,reviewer.blind_spots={share}")), 3000, arm=0, seed=0)
    before = rows.groupby("episode").shift(fill_value=False)
    missed = ~rows["objects"][rows["bad"]]
    blind = 0.3 * share
    again = share + (1 - share) * (0.3 - blind) / (1 - blind)  # if the next bad step were always the same fault
    assert missed.mean() == pytest.approx(0.3, abs=0.03)
    assert missed[before["bad"] & ~before["objects"]].mean() == pytest.approx(again, abs=0.06)


def test_interruptions_wear_the_agent_down_and_nothing_else_does():
    def outcomes(fatigue, policy):
        return sim.rollout(f"swe:tasks=10,agent.fatigue={fatigue}", rule(policy), 5000)["outcome"]

    assert outcomes(0, "never").equals(outcomes(0.2, "never"))
    loss = outcomes(0, "always") - outcomes(0.2, "always")
    assert loss.mean() > 4 * loss.sem()


def test_the_exact_solver_counts_interruptions():
    world = "tabular:agent.fatigue=1"
    exact, rested = (
        sim.truth(w, {"all": rule("always")}, episodes=1).to_frame()["value"][0] for w in (world, "tabular")
    )
    sampled = sim.rollout(world, rule("always"), 100_000)["outcome"]
    assert exact == pytest.approx(sampled.mean(), abs=3.5 * sampled.sem())
    assert exact < rested - 0.02


@pytest.mark.parametrize("world", ["swe:tasks=2,exact=true", "tabular:reviewer.blind_spots=0.5"])
def test_the_exact_solver_refuses_blind_spots(world):
    with pytest.raises(sim.WorldError, match="blind spots"):
        sim.truth(world, {"always": rule("always")})


def test_the_new_settings_enter_digests_and_configs_only_where_they_are_used():
    specs = ("tabular", "tabular:agent.fatigue=0.5", "tabular:reviewer.blind_spots=0.5")
    plain, tiring, blind = (sim.simulate(spec, 5).config for spec in specs)
    assert plain["digest"].startswith("ac380055706e96c8")  # as it was before these settings existed
    assert len({plain["digest"], tiring["digest"], blind["digest"]}) == 3
    assert tiring["agent"] == plain["agent"] | {"fatigue": 0.5}
    assert {"fatigue", "blind_spots"}.isdisjoint([*plain["agent"], *plain["treatments"][0]])
    assert blind["treatments"][0]["blind_spots"] == 0.5


def test_objections_grow_with_length():
    episodes = sim.simulate("swe", 3000, policy=rule("always")).rows.groupby("episode")[["step", "objections"]].max()
    slope, _ = np.polyfit(episodes["step"], episodes["objections"], 1)
    assert 0.08 < slope < 0.2


def test_reviewing_everything_is_not_the_best_candidate():
    rules = {name: rule(text) for name, text in sim.load_world("swe").candidates.items()}
    gains = sim.truth("swe", rules, episodes=10_000).to_frame().set_index("policy")["gain"]
    assert gains.min() < 0 < gains["before submitting"] < gains["always"] < gains["writes and submitting"] - 0.02


@pytest.mark.parametrize("tasks", [0, 2.5, "many"])
def test_the_number_of_tasks_is_checked(tasks):
    with pytest.raises(sim.WorldError, match="whole number"):
        sim.load_world(f"swe:tasks={tasks}")


@pytest.mark.long
def test_a_large_pool_is_like_real_agents_and_reviewers():
    found = swe_statistics("swe:tasks=1000,task_seed=1", 5000)
    bounds = {
        "calls, median": (26, 32),
        "calls, 90th percentile": (70, 90),
        "omissions among failures": (0.33, 0.47),
        "bad step after a bad one": (0.65, 0.91),
        "bad step after any other": (0.02, 0.04),  # real runs have more, which docs/worlds.md explains
        "bad steps missed": (0.27, 0.33),
        "good steps flagged": (0.065, 0.075),
        "objections per call, all reviewed": (0.09, 0.12),
        "objections per episode, all reviewed": (4, 5.5),
    }
    assert not {name: found[name] for name, (low, high) in bounds.items() if not low <= found[name] <= high}
