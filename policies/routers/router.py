"""A learned router, with what is known of it."""

from dataclasses import asdict, dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path

import pandas as pd

from ope.arrays import Floats
from ope.policy import Never, Policy
from policies.routers import storage
from policies.routers.freshness import Marks
from policies.routers.models import Model, Priced, Trees
from policies.routers.schema import Schema
from policies.rules.rule import Rule


@dataclass(frozen=True)
class HeldOut:
    """How the router does on episodes that had no say in it. None where the log cannot say."""

    baseline: str
    method: str  # "held out" or "cross-fitted"
    episodes: int
    note: str  # any reason to doubt the figures
    gain: float | None
    se: float | None
    low: float | None
    high: float | None
    reviews: float | None
    net_gain: float | None
    net_low: float | None
    net_high: float | None


@dataclass(frozen=True, repr=False)
class Router:
    """A policy learned by `train`. Unless a budget mixes two, a tree is exactly the rule that it prints as."""

    _model: Model
    _schema: Schema
    learner: str
    cost: float | tuple[float, ...]  # of any review, or of each treatment arm
    budget: float | None  # reviews per episode
    outcome: str
    trained_on: str  # the log's fingerprint
    training_episodes: int
    importance: dict[str, float]  # the share of decisions that change when a feature is shuffled, greatest first
    held_out: HeldOut | None
    _seen: Marks  # the log's episodes, which cannot confirm it

    @property
    def features(self) -> tuple[str, ...]:
        return self._model.features

    @property
    def remembers(self) -> bool:
        return self._model.remembers

    def probabilities(self, features: pd.DataFrame, /) -> Floats:
        return self._model.probabilities(features)

    def __str__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        """Routers that may act differently never print alike."""
        return described(self._model, self.learner)

    def __repr__(self) -> str:
        return f"<Router {self}>"

    def to_frame(self) -> pd.DataFrame:
        """One row: the rule, and its gain."""
        about = {name: getattr(self, name) for name in ("learner", "cost", "budget", "training_episodes", "importance")}
        return pd.DataFrame([{"rule": str(self)} | about | (asdict(self.held_out) if self.held_out else {})])

    def save(self, path: str | PathLike[str], *, overwrite: bool = False) -> None:
        storage.write(self, Path(path), overwrite)


def described(model: Model, learner: str) -> str:
    if isinstance(model, Priced):
        return f"{learner} router {storage.digest(model)[:16]}"
    return f"{model.rule}; with chance {model.share:g}, instead: {model.generous}" if model.share else str(model.rule)


def as_rule(policy: Policy) -> Rule | None:
    """The rule that acts as the policy does, if it has one."""
    if isinstance(policy, Never):
        return Rule(())
    if isinstance(policy, Router):
        return model.rule if isinstance(model := policy._model, Trees) and not model.share else None
    return policy if isinstance(policy, Rule) else None


def load(path: str | PathLike[str]) -> Router:
    """Read a router written by `Router.save` or `stepin train`."""

    def build(held_out: dict[str, object] | None, **fields: object) -> Router:
        return Router(held_out=held_out and HeldOut(**held_out), **fields)  # type: ignore[arg-type]

    return storage.read(Path(path), build)
