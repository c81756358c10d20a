import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.utils.env_checker import check_env
from scipy import stats

import sim
from policies import rule

IDS = [
    f"stepin/{world}{view}-v0" for world in ("Retail", "Phone", "Coding", "Swe", "Tabular") for view in ("", "Tools")
]


@pytest.mark.parametrize("name", IDS)
def test_every_view_passes_gymnasiums_checks_and_stays_in_its_spaces(name):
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
        assert (lines[1][:6], lines[2][:7], lines[-1][:7] in ("Success", "Failure")) == ("User: ", "Agent: ", True)
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)


def plain(value):
    """Nested results as lists, with each array's type."""
    if isinstance(value, dict):
        return {name: plain(inner) for name, inner in value.items()}
    return [plain(inner) for inner in value] if isinstance(value, tuple) else (value.dtype, value.tolist())


@pytest.mark.parametrize("name", IDS)
def test_the_native_vector_form_equals_a_sync_vector_env_step_for_step(name):
    options = {} if "Tools" in name else {"review_cost": 0.1}
    native = gym.make_vec(name, 5, **options)
    sync = gym.make_vec(name, 5, vectorization_mode="sync", render_mode="ansi", **options)
    assert isinstance(native, (sim.RouterVectorEnv, sim.ToolsVectorEnv))
    assert (native.observation_space, native.action_space) == (sync.observation_space, sync.action_space)
    native.action_space.seed(0)
    resets = [{"seed": 3}, {}, {"seed": [9, 8, 7, 6, 5], "options": {"task": 2}}]
    if gym.__version__.startswith("1.0."):  # which has neither autoreset modes nor partial resets
        resets.append({})
    else:
        assert native.metadata["autoreset_mode"] == sync.metadata["autoreset_mode"]
        resets.append({"options": {"reset_mask": np.arange(5) < 2}})
    ended = 0
    for reset in resets:
        assert plain(native.reset(**reset)) == plain(sync.reset(**reset))
        for _ in range(45):
            result = native.step(actions := native.action_space.sample())
            assert plain(result) == plain(sync.step(actions))
            assert result[0] in native.observation_space
            ended += result[2].sum()
    assert ended >= 10


def test_vector_envs_render_each_episode_and_refuse_bad_use():
    native, sync = (gym.make_vec("stepin/Phone-v0", 3, mode, render_mode="ansi") for mode in (None, "sync"))
    with pytest.raises(gym.error.ResetNeeded):
        native.step([0, 0, 0])
    for envs in (native, sync):
        envs.reset(seed=0)
        for _ in range(12):
            envs.step([0, 1, 2])
    assert native.render() == sync.render()
    for actions in ([0, 1], [0, 1, 3], [0, 0, -1], [0.5, 0, 0]):
        with pytest.raises(gym.error.InvalidAction):
            native.step(actions)


def test_neighbouring_seeds_and_later_episodes_draw_tasks_evenly_and_apart():
    envs = gym.make_vec("stepin/CodingTools-v0", 2280)
    first, second = envs.reset(seed=0)[0]["task"], envs.reset()[0]["task"]
    assert stats.chisquare(np.bincount([*first, *second], minlength=228)).pvalue > 0.001
    assert max((first[1:] == other).mean() for other in (first[:-1], second[1:], second[:-1])) < 0.012


@pytest.mark.long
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
    assert all(
        f"Reviewer: {words}" in text
        for words in ("approves", "replaces it with", "withholds it", "blocks it", "times out")
    )


def test_a_model_can_play_by_schemas_and_its_malformed_calls_are_tool_errors():
    env = sim.ToolsEnv()
    _, info = env.reset(seed=0)
    schemas = {schema["name"]: schema["parameters"] for schema in env.tool_schemas()}
    email = next(value for value in schemas["find_user"]["properties"]["email"]["enum"] if value in info["text"])
    assert env.step(env.action_for("find_user", {"email": email}))[4]["text"].startswith("This is user")
    for name, arguments in (("teleport", {}), ("find_user", {"email": 7}), ("find_user", None)):
        observation, _, done, _, info = env.step(env.action_for(name, arguments))
        assert (observation["error"], done, info["text"][:6]) == (1, False, "Error:")
