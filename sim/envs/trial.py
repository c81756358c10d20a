"""A micro-randomized trial of reviews on any Gymnasium environment."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
import pandas as pd
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

import ope
from ope.errors import shown
from ope.log.columns import has_role
from ope.policy import Policy, checked_probabilities
from sim.definition.ranges import check_value
from sim.errors import WorldError

Info = dict[str, Any]
OfProposal = Callable[[Any, Any], Any]  # given the observation and the proposed action

_MOST_DEFAULT_FEATURES = 32


@dataclass(frozen=True)
class _Design:
    reviewer: OfProposal
    propensity: float | Policy
    features: Callable[[Any, Any], Mapping[str, Any]] | None
    eligible: OfProposal | None
    shadow: bool
    seed: int

    def __post_init__(self) -> None:
        if not isinstance(self.propensity, Policy):
            check_value("propensity", self.propensity, (0.0, 1.0))
        check_value("seed", self.seed, (0, 2**128))


@dataclass
class _Worker:
    """One environment's episodes. Its coins depend on the seed, its number, the episode and the step alone."""

    design: _Design
    number: int
    rows: list[Info] = field(default_factory=list)
    episode: int = -1
    running: bool = False

    def begin(self, observation: Any) -> None:
        self.observation, self.running, self.episode, self.step = observation, True, self.episode + 1, 0
        self.coins = np.random.default_rng([self.design.seed, self.number, self.episode])

    def decide(self, action: Any) -> Any:
        """Log the point, and return the action to run. Its reward is unknown until `record`."""
        design, seen = self.design, self.observation
        features = dict((design.features or _plain_features)(seen, action))
        for name in filter(has_role, features):
            raise WorldError(f"The feature {shown(name)} has the name of one of a log's own columns. Rename it.")
        eligible, draw = design.eligible is None or bool(design.eligible(seen, action)), self.coins.random()
        chance = self._chance(features) if eligible else 0.0
        row = {"episode": f"{self.number}-{self.episode}", "step": self.step, **features, "eligible": eligible}
        row |= {"propensity": chance, "assigned": int(draw < chance), "verdict": None, "reward": math.nan}
        self.rows.append(row)
        self.step += 1
        if row["assigned"] or (design.shadow and eligible):
            preferred = design.reviewer(seen, action)
            approves = preferred is None or _same(preferred, action)
            for name in ["verdict"] * row["assigned"] + ["shadow_verdict"] * design.shadow:
                row[name] = "approve" if approves else "replace"
            return preferred if row["assigned"] and not approves else action
        return action

    def _chance(self, features: Info) -> float:
        if not isinstance(policy := self.design.propensity, Policy):
            return policy
        return float(checked_probabilities(policy, pd.DataFrame([features | {"step": self.step}]), arms=2)[0, 1])

    def record(self, observation: Any, reward: SupportsFloat, ended: bool) -> None:
        self.rows[-1] |= {"reward": float(reward), "last": ended}
        self.observation, self.running = observation, not ended


def _same(one: Any, other: Any) -> bool:
    return data_equivalence(one, other, exact=True) if isinstance(one, (dict, tuple)) else np.array_equal(one, other)


def _plain_features(observation: Any, action: Any) -> Info:
    features = _numbers("observation", observation) | _numbers("action", action)
    if len(features) > _MOST_DEFAULT_FEATURES:
        raise WorldError(
            f"The observation and action hold over {_MOST_DEFAULT_FEATURES} values. Say which matter, with "
            "features=lambda observation, action: {name: value}."
        )
    return features


def _numbers(name: str, value: Any) -> Info:
    if isinstance(value, np.ndarray) and value.ndim:
        value = value.ravel()[: _MOST_DEFAULT_FEATURES + 1].tolist()
    if not isinstance(value, (dict, tuple, list)):
        return {name: value.item() if isinstance(value, (np.generic, np.ndarray)) else value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: number for part, inner in parts for key, number in _numbers(f"{name}_{part}", inner).items()}


def _log(workers: list[_Worker]) -> ope.Log:
    rows = pd.DataFrame([row for worker in workers for row in worker.rows])
    if rows.empty:
        raise WorldError("The trial has no rows yet. Step the environment first.")
    ended = rows.pop("last").eq(True).groupby(rows["episode"]).transform("any") if "last" in rows else False
    rows["reward"] = rows["reward"].where(pd.Series(ended, rows.index))
    return ope.read_log(rows)


class ReviewTrial(gym.Wrapper[Any, Any, Any, Any]):
    """Flips a coin at each step, and on heads runs `reviewer(observation, action)` in place of the agent's action.

    The reviewer approves by returning the same action, or None. `propensity` is the chance of heads, or a policy.
    `features` and `eligible` take the same two arguments. With `shadow`, the reviewer is asked on tails too, and
    ignored. Give each `worker` of one trial its own number. An episode's outcome is the sum of its rewards.
    """

    def __init__(
        self,
        env: gym.Env[Any, Any],
        reviewer: OfProposal,
        *,
        propensity: float | Policy = 0.5,
        features: Callable[[Any, Any], Mapping[str, Any]] | None = None,
        eligible: OfProposal | None = None,
        shadow: bool = True,
        seed: int = 0,
        worker: int = 0,
    ) -> None:
        super().__init__(env)
        check_value("worker", worker, (0, 2**32))
        self._worker = _Worker(_Design(reviewer, propensity, features, eligible, shadow, seed), worker)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._worker.begin(observation)
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        worker = self._worker
        if not worker.running:  # an environment that resets itself takes this step to do so
            result = self.env.step(action)
            worker.begin(result[0])
            return result
        result = self.env.step(worker.decide(action))
        worker.record(result[0], result[1], bool(result[2] or result[3]))
        return result

    def log(self) -> ope.Log:
        """The trial so far. An episode that was reset early, or is still running, has a missing outcome."""
        return _log([self._worker])


class VectorReviewTrial(VectorWrapper):
    """`ReviewTrial` for a vector environment, in any autoreset mode. Slot k draws the coins of worker k."""

    def __init__(
        self,
        env: VectorEnv[Any, Any, Any],
        reviewer: OfProposal,
        *,
        propensity: float | Policy = 0.5,
        features: Callable[[Any, Any], Mapping[str, Any]] | None = None,
        eligible: OfProposal | None = None,
        shadow: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__(env)
        design = _Design(reviewer, propensity, features, eligible, shadow, seed)
        self._workers = [_Worker(design, number) for number in range(env.num_envs)]
        self._same_step = AutoresetMode(env.metadata.get("autoreset_mode", "NextStep")) == AutoresetMode.SAME_STEP

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[Any, Info]:
        chosen = (options or {}).get("reset_mask", [True] * self.num_envs)
        observations, info = self.env.reset(seed=seed, options=options)
        for worker, seen, resets in zip(
            self._workers, iterate(self.observation_space, observations), chosen, strict=True
        ):
            if resets:
                worker.begin(seen)
        return observations, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        proposed = zip(self._workers, iterate(self.action_space, actions), strict=True)
        decided = [worker.decide(action) if worker.running else action for worker, action in proposed]
        batch: Any = create_empty_array(self.single_action_space, self.num_envs)
        result = self.env.step(concatenate(self.single_action_space, decided, batch))
        ended = np.logical_or(result[2], result[3])
        for k, (worker, seen) in enumerate(zip(self._workers, iterate(self.observation_space, result[0]), strict=True)):
            was_running = worker.running
            if was_running:
                worker.record(seen, result[1][k], bool(ended[k]))
            if not was_running or (ended[k] and self._same_step):
                worker.begin(seen)
        return result

    def log(self) -> ope.Log:
        """The trial so far. An episode that was reset early, or is still running, has a missing outcome."""
        return _log(self._workers)
