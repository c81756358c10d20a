"""Simulated sessions of models whose skills are known."""

import json
import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd

from ope.files.writing import staged
from sim.errors import WorldError, check_value
from sim.traffic.dialogue import make_dialogue

_EASE = {"lookup": 0.7, "edit": 0.5, "debug": 0.3}  # the probability of completion at a skill of 0
_USER_SPREAD, _MAX_SKILL = 0.15, 0.15
_START, _SPAN = 1_767_225_600, 60 * 86_400  # in seconds: 60 days from the start of 2026
_SESSIONS_PER_USER = 3


@dataclass(frozen=True)
class Traffic:
    """A simulator of chat sessions that are randomly assigned to models, for testing the arena.

    The probability that a session is completed is the sum of the task's ease, the user's ease and the model's skill.

    Attributes:
        skills: Each model's skill, from -0.15 to 0.15.
        skew: Confounds the model with the task. The worst model's odds of being assigned are multiplied by this on the
            easiest tasks, and divided by it on the hardest. At 1, assignment is uniform.
        sticky: Whether users keep their first model. If they do, easy users return more often to an above-average model
            and hard users to a below-average one, so the mix of users differs by model.
        periods: For a model that is not always available, the start and end of its period, as fractions from 0 to 1.
        drift: For a model whose skill changes, the amount that is added from halfway through.

    Examples:
        >>> import sim
        >>> traffic = sim.Traffic(skills={"old": 0.0, "new": 0.1})
        >>> len(traffic.table(1000))
        1000
        >>> traffic.truth()["net"].tolist()
        [-0.05, 0.05]
    """

    skills: Mapping[str, float] = field(
        default_factory=lambda: {"aspen": 0.06, "birch": 0.02, "cedar": 0.0, "dogwood": -0.04}
    )
    skew: float = 4.0
    sticky: bool = False
    periods: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    drift: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not {*self.periods, *self.drift} <= set(self.skills) or set(self.skills) <= set(self.periods):
            raise WorldError("Give a skill to each model in periods or drift, and leave one model out of periods.")
        for model, skill in self.skills.items():
            for value in (skill, skill + self.drift.get(model, 0)):
                check_value(f"the skill of {model}", value, (-_MAX_SKILL, _MAX_SKILL))
        check_value("skew", self.skew, (1.0, 100.0))

    def truth(self) -> pd.DataFrame:
        """Give the true effect of each model on completion, before any drift.

        Returns:
            One row for each `model`. Its `net` is its skill minus the mean skill of all the models.
        """
        skills = np.array(list(self.skills.values()))
        return pd.DataFrame({"model": list(self.skills), "net": skills - skills.mean()})

    def table(self, sessions: int, *, seed: int = 0) -> pd.DataFrame:
        """Simulate sessions, as a table that the arena reads.

        Args:
            sessions: The number of sessions, up to 10,000,000.
            seed: The random seed.

        Returns:
            One row for each `session`, with its `model`, `score` (1 if it was completed), `propensity`, `task_type`,
            `user`, `segment`, `time` and `cost`.
        """
        check_value("sessions", sessions, (1, 10_000_000))
        rng, skills = np.random.default_rng(seed), np.array(list(self.skills.values()))
        n_users = sessions if self.sticky else max(1, sessions // _SESSIONS_PER_USER)
        user_ease = rng.uniform(-_USER_SPREAD, _USER_SPREAD, n_users)
        time = np.sort(rng.random(sessions))
        user = np.arange(sessions) if self.sticky else rng.integers(n_users, size=sessions)
        task = rng.integers(3, size=sessions)

        start, stop = np.array([self.periods.get(model, (0.0, 1.0)) for model in self.skills]).T
        weights = 1.0 * ((time[:, None] >= start) & (time[:, None] <= stop))
        weights[:, skills.argmin()] *= float(self.skew) ** (1 - task)
        shares = weights / weights.sum(axis=1, keepdims=True)
        model = (rng.random((sessions, 1)) * shares.sum(axis=1, keepdims=True) >= shares.cumsum(axis=1)).sum(axis=1)
        propensity = shares[np.arange(sessions), model]
        if self.sticky:  # the sessions so far are first visits, and each user now returns a random number of times
            loyalty = user_ease / _USER_SPREAD * np.sign(skills - skills.mean())[model]
            user = np.repeat(user, 1 + rng.poisson((_SESSIONS_PER_USER - 1) * (1 + loyalty)))[:sessions]
            model, propensity = model[user], propensity[user]
            is_return = np.diff(user, prepend=-1) == 0
            task = np.where(is_return, rng.integers(3, size=sessions), task[user])
            time = time[user] + is_return * rng.random(sessions) * 0.01

        drift = np.array([self.drift.get(name, 0.0) for name in self.skills])[model] * (time >= 0.5)
        completion = np.array(list(_EASE.values()))[task] + user_ease[user] + skills[model] + drift
        columns = {
            "session": np.arange(sessions),
            "model": np.array(list(self.skills))[model],
            "score": 1.0 * (rng.random(sessions) < completion),
            "propensity": propensity,
            "task_type": np.array(list(_EASE))[task],
            "user": user,
            "segment": np.where(user % 4 == 0, "paid", "free"),
            "time": np.round(_START + time * _SPAN),
            "cost": np.round(0.02 * np.exp(12 * skills[model]) * (1 + task), 4),
        }
        return pd.DataFrame(columns)

    def write(self, path: str | PathLike[str], sessions: int, *, seed: int = 0, overwrite: bool = False) -> None:
        """Write the sessions of `table` as OpenAI-style transcripts in JSON Lines.

        The score is left out, so only a transcript's text shows how it ended.

        Args:
            path: The file to write.
            sessions: The number of sessions, up to 10,000,000.
            seed: The random seed.
            overwrite: Whether to replace an existing file.
        """
        table, rng = self.table(sessions, seed=seed), random.Random(seed)
        with staged(Path(path), overwrite) as draft, draft.open("w", encoding="utf-8") as file:
            for start in range(0, sessions, 10_000):
                for row in table[start : start + 10_000].to_dict("records"):
                    messages = make_dialogue(rng, row["task_type"], self.skills[row["model"]], bool(row.pop("score")))
                    file.write(json.dumps(row | {"messages": messages}) + "\n")
