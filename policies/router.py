"""A learned router, and its file."""

import json
from dataclasses import asdict, dataclass, field
from os import PathLike
from pathlib import Path

import pandas as pd

from ope.arrays import Floats
from ope.errors import PolicyError
from ope.files.text import read_text
from ope.files.writing import staged
from ope.policy import Never, Policy
from policies.freshness import Marks
from policies.rules.rule import Rule, parse_rule

FORMAT, FORMAT_VERSION = "stepin-router", 1
_MAX_BYTES = 2**20


@dataclass(frozen=True)
class HeldOut:
    """How the router did on the episodes that it was not trained on. None where the log cannot say."""

    baseline: str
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


@dataclass(frozen=True)
class Router:
    """A policy learned by `train`. A tree is exactly its rule: `policies.rule(str(router))` acts the same."""

    rule: Rule
    learner: str
    cost: float | tuple[float, ...]  # of any review, or of each treatment arm
    outcome: str
    trained_on: str  # the log's fingerprint
    training_episodes: int
    held_out: HeldOut | None
    seen: Marks = field(repr=False)  # the log's episodes, which cannot confirm it

    @property
    def features(self) -> tuple[str, ...]:
        return self.rule.features

    def probabilities(self, features: pd.DataFrame, /) -> Floats:
        return self.rule.probabilities(features)

    def __str__(self) -> str:
        return str(self.rule)

    def to_frame(self) -> pd.DataFrame:
        """One row: the rule, and its held-out gain."""
        about = {
            "rule": str(self),
            "learner": self.learner,
            "cost": self.cost,
            "training_episodes": self.training_episodes,
        }
        return pd.DataFrame([about | (asdict(self.held_out) if self.held_out else {})])

    def save(self, path: str | PathLike[str], *, overwrite: bool = False) -> None:
        stored = {"format": FORMAT, "format_version": FORMAT_VERSION, **asdict(self), "rule": str(self)}
        with staged(Path(path), overwrite) as draft:
            draft.write_text(json.dumps(stored, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def as_rule(policy: Policy) -> Rule | None:
    """The rule that acts as the policy does, if it has one."""
    if isinstance(policy, Never):
        return Rule(())
    if isinstance(policy, Router):
        return policy.rule
    return policy if isinstance(policy, Rule) else None


def load(path: str | PathLike[str]) -> Router:
    """Read a router written by `Router.save` or `stepin train`."""
    text = read_text(Path(path), PolicyError, _MAX_BYTES)
    try:
        stored = json.loads(text)
        if stored["format"] != FORMAT:
            raise KeyError("format")
        if stored["format_version"] > FORMAT_VERSION:
            raise PolicyError(
                f"has format version {stored['format_version']}, and this stepin reads up to {FORMAT_VERSION}. "
                "Upgrade stepin."
            )
        return Router(
            rule=parse_rule(stored["rule"]),
            learner=str(stored["learner"]),
            cost=tuple(map(float, stored["cost"])) if isinstance(stored["cost"], list) else float(stored["cost"]),
            outcome=str(stored["outcome"]),
            trained_on=str(stored["trained_on"]),
            training_episodes=int(stored["training_episodes"]),
            held_out=stored["held_out"] and HeldOut(**stored["held_out"]),
            seen=Marks.restored(**stored["seen"]),
        )
    except PolicyError as cause:
        raise PolicyError(f"{path}: {cause}") from None
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as cause:
        detail = f"the field {cause} is missing or wrong" if isinstance(cause, KeyError) else str(cause)[:100]
        raise PolicyError(
            f"{path}: is not a whole stepin router ({detail}). Save it again with stepin train."
        ) from None
