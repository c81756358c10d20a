"""Train Stable-Baselines3's PPO to decide when to review: python examples/ppo_router.py

It needs the rl extra: pip install ".[rl]"
"""

import gymnasium as gym
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

import sim  # noqa: F401  (registers the environments)

ENV, COST = "stepin/Retail-v0", 0.02

model = PPO(
    "MlpPolicy",
    make_vec_env(lambda: gym.make(ENV, review_cost=COST), n_envs=8, seed=0),
    n_steps=256,
    batch_size=256,
    gamma=1.0,
    learning_rate=1e-3,
    seed=0,
    device="cpu",
)
model.learn(50_000)


def mean_return(choose) -> float:
    """Return a router's mean return. Every router gets the same 4,096 episodes, none of which PPO was trained on."""
    envs = gym.make_vec(ENV, 4096, review_cost=COST)
    observations, _ = envs.reset(seed=1000)
    returns, running = np.zeros(envs.num_envs), np.ones(envs.num_envs, dtype=bool)
    while running.any():
        observations, rewards, ended, _, _ = envs.step(choose(observations))
        returns += rewards * running
        running &= ~ended
    return returns.mean()


routers = {
    "never": lambda seen: np.zeros(len(seen), dtype=int),
    "always": lambda seen: np.ones(len(seen), dtype=int),
    "PPO": lambda seen: model.predict(seen, deterministic=True)[0],
}
for name, choose in routers.items():
    print(f"{name}: {mean_return(choose):.3f}")
