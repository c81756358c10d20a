"""Sessions of models whose skills are known."""

import json
import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd

from ope.files.writing import staged
from sim.definition.ranges import check_value
from sim.errors import WorldError
from sim.traffic.dialogue import dialogue

_EASE = {"lookup": 0.7, "edit": 0.5, "debug": 0.3}  # the chance of completion, at a skill of 0
_USER_SPREAD, _MOST_SKILL = 0.15, 0.15
_START, _SPAN = 1_767_225_600, 60 * 86_400  # from the start of 2026
_SESSIONS_PER_USER = 3


@dataclass(frozen=True)
class Traffic:
    """A model's skill adds to the chance that a session is completed, as do the task's ease and the user's own.

    The worst model is `skew` times as likely to get the easiest tasks, and as unlikely to get the hardest. With
    `sticky`, users keep their first model, and easy users return more the better it is. `periods` gives the part of the
    time, from 0 to 1, in which a model is on offer. `drift` is added to a skill from halfway on.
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
            raise WorldError("Give a skill to every model that has a period or a drift, and keep one always on offer.")
        for model, skill in self.skills.items():
            for value in (skill, skill + self.drift.get(model, 0)):
                check_value(f"the skill of {model}", value, (-_MOST_SKILL, _MOST_SKILL))
        check_value("skew", self.skew, (1.0, 100.0))

    def truth(self) -> pd.DataFrame:
        """Each model's net on completion, against all of them, before any drift."""
        skills = np.array(list(self.skills.values()))
        return pd.DataFrame({"model": list(self.skills), "net": skills - skills.mean()})

    def table(self, sessions: int, *, seed: int = 0) -> pd.DataFrame:
        """An arena's TABLE, whose score is completion."""
        check_value("sessions", sessions, (1, 10_000_000))
        rng, models, skills = (
            np.random.default_rng(seed),
            np.array(list(self.skills)),
            np.array(list(self.skills.values())),
        )
        users = sessions if self.sticky else max(1, sessions // _SESSIONS_PER_USER)
        ease, when = rng.uniform(-_USER_SPREAD, _USER_SPREAD, users), np.sort(rng.random(sessions))
        user, task = (
            np.arange(sessions) if self.sticky else rng.integers(users, size=sessions),
            rng.integers(3, size=sessions),
        )
        start, stop = np.array([self.periods.get(model, (0.0, 1.0)) for model in self.skills]).T
        odds = 1.0 * ((when[:, None] >= start) & (when[:, None] <= stop))
        odds[:, skills.argmin()] *= float(self.skew) ** (1 - task)
        chances = odds / odds.sum(axis=1, keepdims=True)
        drawn = (rng.random((sessions, 1)) * chances.sum(axis=1, keepdims=True) >= chances.cumsum(axis=1)).sum(axis=1)
        propensity = chances[np.arange(sessions), drawn]
        if self.sticky:
            pull = ease / _USER_SPREAD * np.sign(skills - skills.mean())[drawn]
            user = np.repeat(user, 1 + rng.poisson((_SESSIONS_PER_USER - 1) * (1 + pull)))[:sessions]
            drawn, propensity, returns = drawn[user], propensity[user], np.diff(user, prepend=-1) == 0
            task = np.where(returns, rng.integers(3, size=sessions), task[user])
            when = when[user] + returns * rng.random(sessions) * 0.01
        drift = np.array([self.drift.get(model, 0.0) for model in self.skills])[drawn] * (when >= 0.5)
        chance = np.array(list(_EASE.values()))[task] + ease[user] + skills[drawn] + drift
        columns = {
            "session": np.arange(sessions),
            "model": models[drawn],
            "score": 1.0 * (rng.random(sessions) < chance),
        }
        columns |= {"propensity": propensity, "task_type": np.array(list(_EASE))[task], "user": user}
        columns |= {"segment": np.where(user % 4 == 0, "paid", "free"), "time": np.round(_START + when * _SPAN)}
        return pd.DataFrame(columns | {"cost": np.round(0.02 * np.exp(12 * skills[drawn]) * (1 + task), 4)})

    def write(self, path: str | PathLike[str], sessions: int, *, seed: int = 0, overwrite: bool = False) -> None:
        """The same sessions as OpenAI-style transcripts, one to a line. Only their text tells how they ended."""
        table, rng = self.table(sessions, seed=seed), random.Random(seed)
        with staged(Path(path), overwrite) as draft, draft.open("w", encoding="utf-8") as file:
            for start in range(0, sessions, 10_000):
                for row in table[start : start + 10_000].to_dict("records"):
                    messages = dialogue(rng, row["task_type"], self.skills[row["model"]], bool(row.pop("score")))
                    file.write(json.dumps(row | {"messages": messages}) + "\n")
