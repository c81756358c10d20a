"""A micro-randomized trial of reviews on any Gymnasium environment."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
import pandas as pd
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

import ope
from ope.errors import shown
from ope.log.columns import has_role
from ope.policy import Policy, checked_probabilities
from sim.envs.autoreset import ignores_reset_mask, resets_on_same_step
from sim.envs.views import Info
from sim.errors import PROBABILITY, WorldError, check_value

ProposalFunction = Callable[[Any, Any], Any]  # takes the observation and the proposed action
FeatureFunction = Callable[[Any, Any], Mapping[str, Any]]

_MAX_DEFAULT_FEATURES = 32


@dataclass
class _Worker:
    """Randomizes and logs one environment. `ReviewTrial` explains the settings.

    A draw depends only on the seed, the worker's `number`, the episode and the step.
    """

    reviewer: ProposalFunction
    propensity: float | Policy
    features: FeatureFunction | None
    eligible: ProposalFunction | None
    shadow: bool
    seed: int
    number: int

    def __post_init__(self) -> None:
        check_value("worker", self.number, (0, 2**32))
        if not isinstance(self.propensity, Policy):
            check_value("propensity", self.propensity, PROBABILITY)
        check_value("seed", self.seed, (0, 2**128))
        self.rows: list[Info] = []
        self.episode, self.running = -1, False

    def begin(self, observation: Any) -> None:
        """Start a new episode."""
        self.observation, self.running, self.step = observation, True, 0
        self.episode += 1
        self.rng = np.random.default_rng([self.seed, self.number, self.episode])

    def decide(self, action: Any) -> Any:
        """Draw an arm, log the step, and return the action to run. `record` adds the reward afterwards.

        After an episode has ended, an environment with autoreset uses the next step to reset. That step is not logged.
        """
        if not self.running:
            return action
        seen = self.observation
        features = dict((self.features or _default_features)(seen, action))
        if taken := list(filter(has_role, features)):
            raise WorldError(f"The feature {shown(taken[0])} has the name of one of a log's own columns. Rename it.")
        eligible = self.eligible is None or bool(self.eligible(seen, action))
        propensity = self._propensity(features) if eligible else 0.0
        treated = self.rng.random() < propensity  # drawn even if ineligible, so that step k always uses draw k
        row = {"episode": f"{self.number}-{self.episode}", "step": self.step, **features, "eligible": eligible}
        row |= {"propensity": propensity, "assigned": int(treated), "verdict": None, "reward": math.nan}
        self.rows.append(row)
        self.step += 1
        if not (treated or (self.shadow and eligible)):
            return action
        preferred = self.reviewer(seen, action)
        verdict = "approve" if preferred is None or _same_action(preferred, action) else "replace"
        if self.shadow:
            row["shadow_verdict"] = verdict
        if treated:
            row["verdict"] = verdict
        return preferred if treated and verdict == "replace" else action

    def _propensity(self, features: Info) -> float:
        if not isinstance(policy := self.propensity, Policy):
            return policy
        return float(checked_probabilities(policy, pd.DataFrame([features | {"step": self.step}]), arms=2)[0, 1])

    def record(self, observation: Any, reward: SupportsFloat, ended: bool) -> None:
        """Complete the last row with the environment's response, or start an episode if the step was a reset."""
        if not self.running:
            self.begin(observation)
            return
        self.rows[-1] |= {"reward": float(reward), "last": ended}
        self.observation, self.running = observation, not ended


def _same_action(one: Any, other: Any) -> bool:
    return data_equivalence(one, other, exact=True) if isinstance(one, (dict, tuple)) else np.array_equal(one, other)


def _default_features(observation: Any, action: Any) -> Info:
    features = _flatten("observation", observation) | _flatten("action", action)
    if len(features) > _MAX_DEFAULT_FEATURES:
        raise WorldError(
            f"The observation and action hold over {_MAX_DEFAULT_FEATURES} values. Say which matter, with "
            "features=lambda observation, action: {name: value}."
        )
    return features


def _flatten(name: str, value: Any) -> Info:
    """Return the scalars in a nested value, each named by its path, as in observation_0."""
    if isinstance(value, np.ndarray) and value.ndim:
        value = value.ravel()[: _MAX_DEFAULT_FEATURES + 1].tolist()
    if not isinstance(value, (dict, tuple, list)):
        return {name: value.item() if isinstance(value, (np.generic, np.ndarray)) else value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: number for part, inner in parts for key, number in _flatten(f"{name}_{part}", inner).items()}


class _Trial:
    """The base class of both wrappers, which joins their workers' rows into a log."""

    _workers: list[_Worker]

    def log(self) -> ope.Log:
        """Return the trial so far.

        Returns:
            A log whose outcome is the sum of each episode's rewards. The outcome is missing for an episode that was
            reset early or is still running.
        """
        rows = pd.DataFrame([row for worker in self._workers for row in worker.rows])
        if rows.empty:
            raise WorldError("The trial has no rows yet. Step the environment first.")
        ended = rows.pop("last").eq(True).groupby(rows["episode"]).transform("any") if "last" in rows else False
        rows["reward"] = rows["reward"].where(pd.Series(ended, rows.index))
        return ope.read_log(rows)


class ReviewTrial(_Trial, gym.Wrapper[Any, Any, Any, Any]):
    """Runs a micro-randomized trial of reviews on any Gymnasium environment.

    At each eligible step, a random draw decides whether the agent's action is reviewed. If it is, the reviewer's action
    runs in its place.

    Args:
        env: The environment to wrap.
        reviewer: A function of the observation and the proposed action, which returns the action to run. It approves by
            returning the same action, or None.
        propensity: The probability of a review at each eligible step, or a policy that gives that probability.
        features: A function of the observation and the proposed action, which returns the features to log by name. The
            default logs the values in both, up to 32 of them.
        eligible: A function of the same two arguments, which says whether the step can be reviewed. By default all can.
        shadow: Whether to call the reviewer on unreviewed eligible steps too, and log its verdict without applying it.
        seed: The seed of the randomization.
        worker: This environment's number. Give each environment of one trial a different one.

    Examples:
        >>> import gymnasium as gym, sim
        >>> env = sim.ReviewTrial(gym.make("Blackjack-v1"), lambda hand, action: 0 if hand[0] >= 15 else action)
        >>> for seed in range(100):
        ...     (hand, _), done = env.reset(seed=seed), False
        ...     while not done:
        ...         hand, _, done, _, _ = env.step(int(hand[0] < 19))
        >>> env.log().n_episodes
        100
    """

    def __init__(
        self,
        env: gym.Env[Any, Any],
        reviewer: ProposalFunction,
        *,
        propensity: float | Policy = 0.5,
        features: FeatureFunction | None = None,
        eligible: ProposalFunction | None = None,
        shadow: bool = True,
        seed: int = 0,
        worker: int = 0,
    ) -> None:
        super().__init__(env)
        self._workers = [_Worker(reviewer, propensity, features, eligible, shadow, seed, worker)]

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        """Reset the environment, and start a new episode in the log.

        Args:
            seed: The environment's seed, which does not affect the randomization.
            options: The environment's options.

        Returns:
            The environment's observation and info.
        """
        observation, info = self.env.reset(seed=seed, options=options)
        self._workers[0].begin(observation)
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        """Draw an arm, run the proposed action or the reviewer's, and log the step.

        Args:
            action: The action that the agent proposes.

        Returns:
            The environment's observation, reward, terminated, truncated and info.
        """
        result = self.env.step(self._workers[0].decide(action))
        self._workers[0].record(result[0], result[1], bool(result[2] or result[3]))
        return result


class VectorReviewTrial(_Trial, VectorWrapper):
    """Runs a `ReviewTrial` on a vector environment, in any autoreset mode.

    Slot k is randomized as a `ReviewTrial` with `worker=k` would be. The functions are called for one slot at a time.

    Args:
        env: The vector environment to wrap.
        reviewer: A function of the observation and the proposed action, which returns the action to run. It approves by
            returning the same action, or None.
        propensity: The probability of a review at each eligible step, or a policy that gives that probability.
        features: A function of the observation and the proposed action, which returns the features to log by name. The
            default logs the values in both, up to 32 of them.
        eligible: A function of the same two arguments, which says whether the step can be reviewed. By default all can.
        shadow: Whether to call the reviewer on unreviewed eligible steps too, and log its verdict without applying it.
        seed: The seed of the randomization.
    """

    def __init__(
        self,
        env: VectorEnv[Any, Any, Any],
        reviewer: ProposalFunction,
        *,
        propensity: float | Policy = 0.5,
        features: FeatureFunction | None = None,
        eligible: ProposalFunction | None = None,
        shadow: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__(env)
        self._workers = [
            _Worker(reviewer, propensity, features, eligible, shadow, seed, k) for k in range(env.num_envs)
        ]
        self._same_step = resets_on_same_step(env)

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[Any, Info]:
        """Reset the environment, and start a new episode in the log for each slot that was reset.

        Args:
            seed: The environment's seed or seeds, which do not affect the randomization.
            options: The environment's options. "reset_mask" resets only the slots in which it is true.

        Returns:
            The environment's observations and infos.
        """
        chosen = (options or {}).get("reset_mask", [True] * self.num_envs)
        if not all(chosen) and ignores_reset_mask(self.env):
            raise WorldError("Gymnasium 1.0 ignores reset_mask. Reset every slot, or install gymnasium 1.1 or later.")
        observations, info = self.env.reset(seed=seed, options=options)
        by_slot = iterate(self.observation_space, observations)
        for worker, seen, resets in zip(self._workers, by_slot, chosen, strict=True):
            if resets:
                worker.begin(seen)
        return observations, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        """Draw an arm in each slot, run the resulting actions, and log them. A step that resets a slot is not logged.

        Args:
            actions: The batch of actions that the agent proposes.

        Returns:
            The environment's observations, rewards, terminations, truncations and infos.
        """
        proposed = zip(self._workers, iterate(self.action_space, actions), strict=True)
        decided = [worker.decide(action) for worker, action in proposed]
        batch: Any = create_empty_array(self.single_action_space, self.num_envs)
        result = self.env.step(concatenate(self.single_action_space, decided, batch))
        ended = np.logical_or(result[2], result[3])
        for k, (worker, seen) in enumerate(zip(self._workers, iterate(self.observation_space, result[0]), strict=True)):
            worker.record(seen, result[1][k], bool(ended[k]))
            if self._same_step and not worker.running:
                worker.begin(seen)
        return result
