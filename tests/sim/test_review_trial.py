"""A randomized trial of reviews on any Gymnasium environment."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.vector import SyncVectorEnv

import ope
import sim
from policies import rule

OLD_GYMNASIUM = gym.__version__.startswith("1.0.")  # which has neither autoreset modes nor partial resets


class Corridor(gym.Env):
    """Three calls, each of which pays its own action."""

    observation_space, action_space = gym.spaces.Discrete(4), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return 0, {}

    def step(self, action):
        self.place += 1
        return self.place, float(action), self.place == 3, False, {}


def insist(observation, action):
    return 1


def by_turns(order):
    """Two workers that reset themselves, stepped in the given order."""
    workers = [sim.ReviewTrial(gym.wrappers.Autoreset(Corridor()), insist, worker=k) for k in (0, 1)]
    for worker in workers:
        worker.reset()
    for k in order:
        workers[k].step(0)
    return ope.read_log(pd.concat([worker.log().to_frame() for worker in workers], ignore_index=True))


@pytest.mark.parametrize("mode", ["NextStep"] if OLD_GYMNASIUM else list(gym.vector.AutoresetMode))
def test_a_reset_step_is_neither_randomized_nor_logged(mode, quiet):
    options = {} if OLD_GYMNASIUM else {"autoreset_mode": mode}
    envs = sim.VectorReviewTrial(SyncVectorEnv([Corridor] * 2, **options), insist)
    envs.reset(seed=0)
    ended = 0
    while ended < 6:
        over = envs.step(np.zeros(2, dtype=int))[2]
        ended += over.sum()
        if not OLD_GYMNASIUM and mode == gym.vector.AutoresetMode.DISABLED and over.any():
            envs.reset(options={"reset_mask": over})
    log = envs.log()
    assert (np.diff(log.offsets).tolist(), log.randomized.sum()) == ([3] * 6, 18)
    assert log.rows["observation"].tolist() == [0, 1, 2] * 6
    assert log.rows["reward"].equals(log.rows["assigned"].astype(float))

    shuffled = ope.read_log(log.to_frame().sample(frac=1, random_state=0))
    results = ope.evaluate(log, {"always": rule("always")}, estimator="tis").to_frame()
    for other in (shuffled, by_turns([0] * 11 + [1] * 11), by_turns([0, 1, 1, 0] * 5 + [1, 0])):
        pd.testing.assert_frame_equal(other.to_frame(), log.to_frame())
        pd.testing.assert_frame_equal(
            ope.evaluate(other, {"always": rule("always")}, estimator="tis").to_frame(), results
        )


def test_a_reset_step_is_not_logged_in_a_native_vector_env(quiet):
    envs = sim.VectorReviewTrial(gym.make_vec("stepin/Tabular-v0", 2, world="tabular:horizon=3"), insist)
    envs.reset(seed=0)
    for _ in range(11):
        envs.step(np.zeros(2, dtype=int))
    log = envs.log()
    assert (np.diff(log.offsets).tolist(), log.randomized.sum()) == ([3] * 6, 18)
    assert (
        log.rows[f"observation_{envs.unwrapped.observation_names.index('step')}"].tolist() == [0, 1, 2] * 6
    )  # the world's own count of steps


@pytest.mark.parametrize("form", ["vector_entry_point", "sync"])
def test_a_partial_reset_starts_one_episode_or_is_refused_where_it_would_start_all(form, quiet):
    envs = sim.VectorReviewTrial(gym.make_vec("stepin/Tabular-v0", 2, form, world="tabular:horizon=3"), insist)
    actions, first = np.zeros(2, dtype=int), {"reset_mask": np.array([True, False])}
    envs.reset(seed=0)
    envs.step(actions)
    if refused := OLD_GYMNASIUM and form == "sync":
        with pytest.raises(sim.WorldError, match="ignores reset_mask"):
            envs.reset(options=first)
    else:
        envs.reset(options=first)
    envs.step(actions)
    seen = envs.log().rows[f"observation_{sim.RouterEnv('tabular').observation_names.index('step')}"]
    assert seen.tolist() == ([0, 1, 0, 1] if refused else [0, 0, 0, 1])


def play(env, episodes, choose):
    returns = np.zeros(episodes)
    for episode in range(episodes):
        (observation, _), over = env.reset(seed=episode), False
        while not over:
            observation, reward, terminated, truncated, _ = env.step(choose(observation))
            returns[episode], over = returns[episode] + reward, terminated or truncated
    return returns


@pytest.mark.long
def test_a_trial_on_blackjack_finds_what_its_reviewer_is_worth():
    def timid(hand, action=None):
        return int(hand[0] < 12)

    def rash(hand):
        return int(hand[0] < 20)

    trial = sim.ReviewTrial(gym.make("Blackjack-v1"), timid, eligible=lambda hand, action: action == 1)
    play(trial, 6000, rash)
    log = trial.log()
    row = ope.evaluate(log, {"always": rule("always")}).to_frame().iloc[0]
    change = play(gym.make("Blackjack-v1"), 12_000, timid) - play(gym.make("Blackjack-v1"), 12_000, rash)
    assert (row["shadow"], row["low"] > 0, log.rows["eligible"].equals(log.rows["action"] == 1)) == (True, True, True)
    assert row["gain"] == pytest.approx(change.mean(), abs=3.5 * np.hypot(row["se"], pd.Series(change).sem()))


def test_the_control_arm_is_the_bare_environment_and_a_policy_can_give_the_propensity():
    def push(observation):
        return int(observation[2] > 0)

    trial = sim.ReviewTrial(gym.make("CartPole-v1"), insist, propensity=0.0)
    assert play(trial, 5, push).tolist() == play(gym.make("CartPole-v1"), 5, push).tolist()
    routed = sim.ReviewTrial(Corridor(), insist, propensity=rule("step == 1"), shadow=False)
    assert play(routed, 2, lambda _: 0).tolist() == [1, 1]
    assert "shadow_verdict" not in routed.log().rows


def test_an_episode_cut_short_has_a_missing_outcome(quiet):
    trial = sim.ReviewTrial(Corridor(), insist, propensity=1.0)
    with pytest.raises(sim.WorldError, match="no rows yet"):
        trial.log()
    for steps in (3, 1, 3, 2):
        trial.reset()
        for _ in range(steps):
            trial.step(0)
    assert np.nan_to_num(trial.log().outcomes("outcome"), nan=-1).tolist() == [3, -1, 3, -1]


def test_features_that_would_spoil_the_log_are_refused():
    trial = sim.ReviewTrial(Corridor(), insist, features=lambda observation, action: {"Reward": 1})
    with pytest.raises(sim.WorldError, match="Rename it"):
        play(trial, 1, lambda _: 0)
    with pytest.raises(sim.WorldError, match="Say which matter"):
        play(sim.ReviewTrial(sim.ToolsEnv("coding"), insist), 1, lambda _: 0)
