"""A plan, which is what a team commits to before it sees any outcome, and the TOML file that holds it."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, ValidationError

import ope
from ope.arms import Arms
from ope.arrays import episode_sums
from ope.errors import InputError, shown, too_new
from ope.estimators.registry import resolve_estimator
from ope.files.settings import read_toml, validation_message
from ope.inference.clusters import Clusters
from ope.inference.sequential import anytime_level
from ope.log.order import finished_in_order
from ope.log.outcomes import read_costs, result_names
from ope.policy import Policy
from policies.confirming.confirmation import PLANNED
from policies.confirming.contrast import estimate_mean
from policies.naming import policy_from
from policies.planning.design import Design
from policies.planning.logging_policy import LoggingPolicy
from policies.rules.conditions import ALWAYS
from policies.rules.parsing import parse_condition

FORMAT_VERSION = 3  # version 2 added [regimes] and clustering by any column, and 3 added [prices] and named arms
MAX_CANDIDATES = 1000
DEFAULT_UTILITY = {"outcome": 1.0}  # the primary outcome, in the direction that the log declares


_Probability = Annotated[float, Field(ge=0, le=1)]
Propensities = Annotated[
    Annotated[list[_Probability], Tag("")] | Annotated[dict[str, _Probability], Tag("by name")],
    Discriminator(lambda given: "by name" if isinstance(given, dict) else ""),
]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class Veto(_Strict):
    """Limits on a result's value and on its gain over the baseline, all in the result's own sign."""

    least_value: float | None = None
    most_value: float | None = None
    least_gain: float | None = None
    most_gain: float | None = None


class Stop(_Strict):
    """Stops a trial once its own mean of a result is shown to be below or above a limit."""

    below: float | None = None
    above: float | None = None


class Limits(_Strict):
    """The most episodes and reviews that a trial may use."""

    episodes: int | None = Field(default=None, ge=1)
    reviews: int | None = Field(default=None, ge=1)


class Regime(_Strict):
    """A policy that a share of the episodes follow from start to end."""

    policy: str
    share: float


class Terms(_Strict):
    """The keys of a plan's file (see docs/planning.md). The plan's hash depends on their names and defaults."""

    format_version: int = 1
    baseline: str = "never"
    completion: str = "outcome"
    least_completion: float | None = None
    holdout: float = Field(0.4, ge=0, lt=1)
    seed: int = Field(0, ge=0)
    estimator: str = "auto"
    cluster: str | None = Field(None, min_length=1)
    shadow: Literal["auto", "off"] = "auto"
    candidates: dict[str, str] = Field(min_length=1, max_length=MAX_CANDIDATES)
    utility: dict[str, float] = Field(DEFAULT_UTILITY, min_length=1)
    vetoes: dict[str, Veto] = {}
    limits: Limits = Limits()
    stop: dict[str, Stop] = {}
    coin: dict[str, Propensities] = {}
    regimes: dict[str, Regime] = {}
    prices: dict[str, Annotated[float, Field(ge=0)]] = {}

    def versioned(self) -> "Terms":
        """Return the terms with the lowest format version that can hold them.

        So an earlier release still reads every plan that it could follow, and asks for an upgrade on any other. The
        hash, which covers the version, is then the same whichever version a file states.
        """
        if self.format_version < 1:  # version 1 accepted and hashed such a number
            return self
        is_new = self.regimes or self.cluster not in (None, "task", "episode")
        has_names = self.prices or any(isinstance(row, dict) for row in self.coin.values())
        return self.model_copy(update={"format_version": 3 if has_names else 2 if is_new else 1})

    def completion_column(self, log: ope.Log) -> str:
        """Return the outcome that `least_completion` applies to. Raises `InputError` if lower is better for it."""
        column = log.outcome_name(None if self.completion == "outcome" else self.completion)
        if column in log.lower_is_better:
            raise InputError(
                f"The plan's least_completion is a lower limit on {column}, but lower {column} is better. Set "
                f"`completion` to another outcome, or use a veto instead: {column} = {{ most_value = LIMIT }}."
            )
        return column


@dataclass(frozen=True, eq=False)
class Plan:
    """The candidates, limits and rules of choice that were fixed before a trial. Make one with `read_plan`.

    Only the attributes below, `digest` and `stop_reason` are public. The rest serves stepin itself.

    Attributes:
        baseline: The policy that candidates must beat.
        candidates: The policies to choose among, by name.
        coin: The logging policy, which gives each arm's propensity at each decision. It is None if the plan sets none.
        design: The regimes and their shares, if each episode is to follow one policy. Otherwise it is None. A plan has
            at most one of `coin` and `design`.
    """

    terms: Terms
    baseline: Policy
    candidates: Mapping[str, Policy]
    coin: LoggingPolicy | None
    design: Design | None

    @cached_property
    def digest(self) -> str:
        """The plan's SHA-256 hash. It covers each router's rule or model, but not the file's comments or layout."""
        stated: dict[str, Any] = self.terms.model_dump(exclude_defaults=True) | {"coin": list(self.terms.coin.items())}
        stated |= {"baseline": str(self.baseline), "candidates": {k: str(v) for k, v in self.candidates.items()}}
        if self.design is not None:
            for name, policy in self.design.regimes.items():
                stated["regimes"][name]["policy"] = str(policy)
        return hashlib.sha256(json.dumps(stated, sort_keys=True).encode()).hexdigest()

    def stop_reason(self, log: ope.Log, order: str | None = None) -> str | None:
        """Check a running trial against the plan's limits and stop conditions. You may check as often as you like.

        Args:
            log: The trial's log so far.
            order: The column that gives the order in which episodes started, if their ids do not.

        Returns:
            The reason to stop, in words, or None if the trial may go on.
        """
        used = {"episodes": log.n_episodes, "reviews": int((log.arm > 0).sum())}
        for name, limit in self.terms.limits:
            if limit is not None and used[name] >= limit:
                return f"it has used {used[name]:,} {name} of the {limit:,} planned"
        return self.crossed(log, order)

    def with_terms(self, **changes: Any) -> "Plan":
        """Return the plan with other settings for its analysis, such as `shadow`. Its policies stay as they are."""
        return replace(self, terms=self.terms.model_copy(update=changes))

    def evaluate(self, log: ope.Log, candidates: Mapping[str, Policy], **options: Any) -> ope.Evaluation:
        """Call `ope.evaluate` with the plan's baseline and estimator."""
        return ope.evaluate(log, candidates, baseline=self.baseline, estimator=self.terms.estimator, **options)

    def crossed(self, log: ope.Log, order: str | None = None) -> str | None:
        """Describe the first stop condition that an always-valid interval shows to be met, or return None."""
        for name, stop in self.terms.stop.items():
            column = result_names(log, name)[0]
            is_outcome = column in log.outcome_names
            done = log.select(finished_in_order(log, column if is_outcome else log.outcome_name(), order))
            if done.n_episodes < 2:
                continue
            values = done.outcomes(column) if is_outcome else episode_sums(read_costs(done, column), done.offsets)
            clusters = Clusters.of(done, None if self.terms.cluster == "task" else self.terms.cluster)
            mean = estimate_mean(values, clusters.of_episode, values, early=True)
            for side, limit in stop:
                if limit is not None and (reason := self.limit_crossed(column, mean, len(values), side, limit)):
                    return reason
        return None

    def limit_crossed(self, column: str, mean: ope.Estimate, episodes: int, side: str, limit: float) -> str | None:
        """Say so if the always-valid interval of a mean is wholly on this `side` of a limit, "below" or "above"."""
        low, high = mean.interval(anytime_level(episodes, self.terms.limits.episodes or PLANNED))
        is_crossed = high < limit if side == "below" else low > limit
        return f"its mean {column} ({low:.4g} to {high:.4g}) is {side} {limit:g}" if is_crossed else None


def read_plan(path: str | PathLike[str]) -> Plan:
    """Read a plan from a TOML file. docs/planning.md lists its keys.

    Args:
        path: The file. Paths of routers inside it are relative to its folder.

    Returns:
        The plan.

    Raises:
        InputError: If the file is not a valid plan.

    Examples:
        >>> import pathlib, policies
        >>> _ = pathlib.Path("plan.toml").write_text('candidates = { writes = "write == 1" }')
        >>> policies.read_plan("plan.toml").candidates
        {'writes': rule('write == 1')}
    """
    settings = read_toml(path := Path(path), InputError)
    try:
        return plan_from(settings, path.parent)
    except InputError as cause:
        raise InputError(f"{path}: {cause}") from None


def plan_from(settings: Mapping[str, Any], folder: Path = Path()) -> Plan:
    """Validate a plan's settings, and load its policies. Paths of routers are relative to `folder`."""
    if isinstance(version := settings.get("format_version"), int) and version > FORMAT_VERSION:
        raise InputError(too_new(version, FORMAT_VERSION))
    try:
        terms = Terms(**settings).versioned()
    except ValidationError as invalid:
        # A misspelled key also makes the right one missing, and the misspelling is the more useful error.
        raise InputError(_explain_fault(min(invalid.errors(), key=lambda fault: fault["type"] == "missing"))) from None
    resolve_estimator(terms.estimator)
    for table, entries in (("vetoes", terms.vetoes), ("stop", terms.stop)):
        if empty := [name for name, entry in entries.items() if not entry.model_fields_set]:
            raise InputError(f"{table}.{empty[0]} sets no limit. Give it one, or remove it.")
    if terms.coin and terms.regimes:
        raise InputError("has both [coin] and [regimes]. A trial draws either each arm or each regime, so keep one.")
    candidates = {name: policy_from(text, folder) for name, text in terms.candidates.items()}
    baseline = policy_from(terms.baseline, folder)
    return Plan(terms, baseline, candidates, _logging_policy(terms.coin), _design(terms.regimes, folder))


def _explain_fault(fault: Any) -> str:
    """Return the message for one of pydantic's validation errors."""
    place = ".".join(str(part) for part in fault["loc"] if part not in ("", "by name"))
    if fault["loc"][0] == "regimes" and fault["type"] in ("missing", "model_type"):
        return (
            f'has no policy and share in {".".join(fault["loc"][:2])}. Write it as {{ policy = "never", share = 0.5 }}.'
        )
    if fault["type"] == "missing":
        return f'has no {place}. Add a [{place}] table, with lines such as writes = "write == 1".'
    tables: dict[str, type[BaseModel]] = {"vetoes": Veto, "stop": Stop, "limits": Limits, "regimes": Regime}
    *table, key = fault["loc"]
    known = (tables.get(table[0], Terms) if table else Terms).model_fields
    return validation_message(fault, place, known, bool(table) and key in Terms.model_fields)


def _logging_policy(table: Mapping[str, Propensities]) -> LoggingPolicy | None:
    """Return the logging policy of a plan's [coin] table, or None if the table is empty."""
    if not table:
        return None
    arms = Arms(dict.fromkeys(name for row in table.values() if isinstance(row, dict) for name in row))
    if arms and not all(isinstance(row, dict) for row in table.values()):
        raise InputError("[coin] names the arms on some lines only. Name them on every line, or on none.")
    rows = [[row.get(str(name), 0.0) for name in arms] if isinstance(row, dict) else row for row in table.values()]
    conditions, n_arms = tuple(map(parse_condition, table)), len(rows[0])
    if conditions[-1] != ALWAYS:
        raise InputError(
            "[coin] leaves some rows without propensities. End it with a line such as always = [0.5, 0.5]."
        )
    for text, propensities in zip(table, rows, strict=True):
        if len(propensities) != max(n_arms, 2) or abs(sum(propensities) - 1) > 1e-6:
            raise InputError(
                f"[coin] has {propensities} for {shown(text)}. Give a probability for each arm, control first, "
                "adding up to 1."
            )
    return LoggingPolicy(conditions, tuple(map(tuple, rows)), arms or None)


def _design(table: Mapping[str, Regime], folder: Path) -> Design | None:
    """Return the design of a plan's [regimes] table, or None if the table is empty."""
    if not table:
        return None
    regimes = {name: policy_from(regime.policy, folder) for name, regime in table.items()}
    return Design(regimes, {name: regime.share for name, regime in table.items()})


def as_toml(terms: Terms) -> str:
    """Return the text of a plan's file."""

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
