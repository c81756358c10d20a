import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.utils.env_checker import check_env

import sim
from policies import rule


@pytest.mark.parametrize("name", ["stepin/Retail-v0", "stepin/RetailTools-v0"])
def test_both_views_pass_gymnasiums_checks_and_stay_in_their_spaces(name):
    check_env(gym.make(name).unwrapped)
    env = gym.make(name, render_mode="ansi")
    env.action_space.seed(0)
    for seed in range(20):
        env.reset(seed=seed)
        done = False
        while not done:
            observation, _, done, _, _ = env.step(env.action_space.sample())
            assert observation in env.observation_space
        lines = env.render().splitlines()
        assert (lines[1][:11], lines[2][:7], lines[-1][:7] in ("Success", "Failure")) == (
            "User: I am ",
            "Agent: ",
            True,
        )
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)


def test_a_rule_earns_the_same_in_the_router_view_as_in_rollouts():
    env, policy, returns = gym.make("stepin/Retail-v0", review_cost=0.1), rule("write == 1"), []
    for seed in range(456):
        (_, info), total, done = env.reset(seed=seed, options={"task": seed % 228}), 0, False
        while not done:
            _, reward, done, _, info = env.step(int(policy.probabilities(pd.DataFrame([info["features"]]))[0, 1]))
            total += reward
        returns.append(total)
    runs = sim.rollout("retail", policy, 22_800)
    expected = (runs["outcome"] - 0.1 * runs["reviews"]).mean()
    assert np.mean(returns) == pytest.approx(expected, abs=3.5 * pd.Series(returns).sem())


def test_the_router_view_shows_every_kind_of_review():
    env, text = sim.RouterEnv(render_mode="ansi"), ""
    for seed in range(60):
        env.reset(seed=seed)
        while not env.step(1)[2]:
            pass
        text += env.render()
    assert all(f"Reviewer: {words}" in text for words in ("approves", "replaces it with", "withholds it", "blocks it"))


def test_a_model_can_play_by_schemas_and_its_malformed_calls_are_tool_errors():
    env = sim.ToolsEnv()
    _, info = env.reset(seed=0)
    schemas = {schema["name"]: schema["parameters"] for schema in env.tool_schemas()}
    email = next(value for value in schemas["find_user"]["properties"]["email"]["enum"] if value in info["text"])
    assert env.step(env.action_for("find_user", {"email": email}))[4]["text"].startswith("This is user")
    for name, arguments in (("teleport", {}), ("find_user", {"email": 7}), ("find_user", None)):
        observation, _, done, _, info = env.step(env.action_for(name, arguments))
        assert (observation["error"], done, info["text"][:6]) == (1, False, "Error:")
