"""What a team commits to before it sees outcomes, and its TOML file."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

import ope
from ope.arrays import episode_sums
from ope.errors import InputError, shown, too_new
from ope.estimators.registry import resolve_estimator
from ope.files.settings import explained, read_toml
from ope.inference.clusters import Clusters
from ope.inference.sequential import anytime_level
from ope.log.order import finished_in_order
from ope.log.outcomes import read_costs, result_names
from ope.policy import Policy
from policies.confirming.confirmation import PLANNED
from policies.confirming.contrast import mean_difference
from policies.naming import policy_from
from policies.planning.coin import Coin
from policies.rules.conditions import Constant
from policies.rules.parsing import parse_condition

FORMAT_VERSION = 1
MAX_CANDIDATES = 1000
REVIEWS = "reviews"


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class Veto(_Strict):
    """Limits on a result's value, and on its gain over the baseline."""

    least_value: float | None = None
    most_value: float | None = None
    least_gain: float | None = None
    most_gain: float | None = None


class Stop(_Strict):
    below: float | None = None
    above: float | None = None


class Limits(_Strict):
    episodes: int | None = Field(default=None, ge=1)
    reviews: int | None = Field(default=None, ge=1)


class Terms(_Strict):
    """The file's keys. docs/planning.md explains them."""

    format_version: int = FORMAT_VERSION
    baseline: str = "never"
    completion: str = "outcome"
    least_completion: float | None = None
    holdout: float = Field(0.4, ge=0, lt=1)
    seed: int = Field(0, ge=0)
    estimator: str = "auto"
    cluster: Literal["task", "episode"] | None = None
    shadow: Literal["auto", "off"] = "auto"
    candidates: dict[str, str] = Field(min_length=1, max_length=MAX_CANDIDATES)
    utility: dict[str, float] = Field({"outcome": 1.0}, min_length=1)
    vetoes: dict[str, Veto] = {}
    limits: Limits = Limits()
    stop: dict[str, Stop] = {}
    coin: dict[str, list[Annotated[float, Field(ge=0, le=1)]]] = {}


@dataclass(frozen=True, eq=False)
class Plan:
    """Make one with `read_plan`. Its public parts are `digest`, `baseline`, `candidates`, `coin` and `stop_reason`."""

    terms: Terms
    baseline: Policy
    candidates: Mapping[str, Policy]
    coin: Coin | None

    @cached_property
    def digest(self) -> str:
        """Of what the plan means: comments and layout do not count, and a router's rule does."""
        stated = self.terms.model_dump(exclude_defaults=True) | {"coin": list(self.terms.coin.items())}
        stated |= {"baseline": str(self.baseline), "candidates": {k: str(v) for k, v in self.candidates.items()}}
        return hashlib.sha256(json.dumps(stated, sort_keys=True).encode()).hexdigest()

    def stop_reason(self, log: ope.Log, order: str | None = None) -> str | None:
        """Why a running trial should stop now, if it should. It may be asked at any time, and as often as you like."""
        limits = self.terms.limits
        used = {"episodes": log.n_episodes, "reviews": int((log.arm > 0).sum())}
        for name, limit in limits:
            if limit is not None and used[name] >= limit:
                return f"it has used {used[name]:,} {name} of the {limit:,} planned"
        return self.crossed(log, order)

    def crossed(self, log: ope.Log, order: str | None = None) -> str | None:
        """The stop condition that is surely met, if any is."""
        limits = self.terms.limits
        for name, stop in self.terms.stop.items():
            column = result_names(log, name)[0]
            is_outcome = column in log.outcome_names
            done = log.select(finished_in_order(log, column if is_outcome else log.outcome_name(), order))
            if done.n_episodes < 2:
                continue
            values = done.outcomes(column) if is_outcome else episode_sums(read_costs(done, column), done.offsets)
            mean = mean_difference(
                values,
                Clusters.of(done, "episode" if self.terms.cluster == "episode" else None).of_episode,
                values,
                early=True,
            )
            low, high = mean.interval(anytime_level(len(values), limits.episodes or PLANNED))
            for side, crossed in (("below", high < _or(stop.below, -np.inf)), ("above", low > _or(stop.above, np.inf))):
                if crossed:
                    return f"its mean {column} ({low:.4g} to {high:.4g}) is {side} {getattr(stop, side):g}"
        return None


def _or(value: float | None, otherwise: float) -> float:
    return otherwise if value is None else value


def read_plan(path: str | PathLike[str]) -> Plan:
    """Paths of routers in it start from its folder."""
    settings = read_toml(path := Path(path), InputError)
    try:
        return plan_from(settings, path.parent)
    except InputError as cause:
        raise InputError(f"{path}: {cause}") from None


def plan_from(settings: Mapping[str, Any], folder: Path = Path()) -> Plan:
    if isinstance(version := settings.get("format_version"), int) and version > FORMAT_VERSION:
        raise InputError(too_new(version, FORMAT_VERSION))
    try:
        terms = Terms(**settings)
    except ValidationError as invalid:
        raise InputError(_explained(min(invalid.errors(), key=lambda fault: fault["type"] == "missing"))) from None
    resolve_estimator(terms.estimator)
    for table, entries in (("vetoes", terms.vetoes), ("stop", terms.stop)):
        for name in (name for name, entry in entries.items() if not entry.model_fields_set):
            raise InputError(f"{table}.{name} sets no limit. Give it one, or remove it.")
    candidates = {name: policy_from(text, folder) for name, text in terms.candidates.items()}
    return Plan(terms, policy_from(terms.baseline, folder), candidates, _coin(terms.coin) if terms.coin else None)


def _explained(fault: Any) -> str:
    place = ".".join(map(str, fault["loc"]))
    if fault["type"] == "missing":
        return f'has no {place}. Add a [{place}] table, with lines such as writes = "write == 1".'
    tables: dict[str, type[BaseModel]] = {"vetoes": Veto, "stop": Stop, "limits": Limits}
    *table, key = fault["loc"]
    known = (tables.get(table[0], Terms) if table else Terms).model_fields
    return explained(fault, place, known, bool(table) and key in Terms.model_fields)


def _coin(table: Mapping[str, list[float]]) -> Coin:
    conditions, arms = tuple(map(parse_condition, table)), len(next(iter(table.values())))
    if conditions[-1] != Constant(True):
        raise InputError("the coin leaves some rows without chances. End it with a line such as always = [0.5, 0.5].")
    for text, chances in table.items():
        if len(chances) != max(arms, 2) or abs(sum(chances) - 1) > 1e-6:
            raise InputError(
                f"the coin for {shown(text)} is {chances}. Give a chance for each arm, control first, adding up to 1."
            )
    return Coin(conditions, tuple(map(tuple, table.values())))


def as_toml(terms: Terms) -> str:
    def key(text: str) -> str:
        return text if text.isidentifier() and text.isascii() else value(text)

    def value(item: Any) -> str:
        if isinstance(item, dict):
            return "{ " + ", ".join(f"{key(name)} = {value(inner)}" for name, inner in item.items()) + " }"
        return json.dumps(item, ensure_ascii=False).replace("\x7f", "\\u007f")

    stated = terms.model_dump(exclude_none=True)
    lines = [f"{name} = {value(item)}" for name, item in stated.items() if not isinstance(item, dict)]
    for table, entries in stated.items():
        if isinstance(entries, dict) and entries:
            lines += ["", f"[{table}]", *(f"{key(name)} = {value(item)}" for name, item in entries.items())]
    return "\n".join(lines) + "\n"
