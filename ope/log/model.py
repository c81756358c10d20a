"""A validated log in memory."""

import hashlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats, Ints, at_arm, episode_of_rows, episode_sums, offsets_of
from ope.diagnostics import Code, Diagnostic
from ope.errors import LogError, choices, listed, shown, warn
from ope.files.names import as_names, find_name, normalised
from ope.log.columns import has_role, in_family


@dataclass(frozen=True, eq=False, repr=False)
class Log:
    """One row per decision point, sorted by episode and step. Make one with `read_log`.

    Its public parts are `source`, `features`, `n_episodes`, `n_arms`, `to_frame` and `select`.
    """

    source: str
    rows: pd.DataFrame
    offsets: Ints
    # [row, arm]. An ineligible row is a sure arm 0. Under `pscore` with 3+ arms, undrawn arms are NaN.
    propensity: Floats
    features: tuple[str, ...]
    left_out: Mapping[str, str] = field(default_factory=dict)  # would-be features, each with the reason
    changed_by_approval: tuple[str, ...] = ()
    lower_is_better: tuple[str, ...] = ()  # the results that are declared so, by their column names
    pools_phases: bool = False
    propensity_mismatch: bool = False  # the draws do not follow the propensities
    concerns: tuple[Diagnostic, ...] = ()  # the warnings given on reading
    config: Mapping[str, Any] = field(default_factory=dict)
    unsettled: frozenset[str] = frozenset()  # of a live trial: the first episode that is running, and all later ones
    status: Mapping[str, Any] = field(default_factory=dict)  # what `check` adds for a live trial

    def __repr__(self) -> str:
        return f"<Log {self.source}: {self.n_episodes:,} episodes, {len(self.rows):,} rows>"

    def to_frame(self) -> pd.DataFrame:
        """The rows under stepin's column names; `read_log` takes them back unchanged."""
        return self.rows.copy()

    @property
    def n_episodes(self) -> int:
        return len(self.offsets) - 1

    @property
    def n_arms(self) -> int:
        return self.propensity.shape[1]

    @cached_property
    def episode_of_row(self) -> Ints:
        return episode_of_rows(self.offsets)

    @cached_property
    def eligible(self) -> Bools:
        return self.rows["eligible"].to_numpy(dtype=bool)

    @cached_property
    def arm(self) -> Ints:
        """The arm drawn; 0 where no coin was in play."""
        return np.where(self.eligible, self.rows["assigned"].to_numpy(), 0)

    @cached_property
    def drawn_propensity(self) -> Floats:
        return at_arm(self.propensity, self.arm)

    @cached_property
    def randomized(self) -> Bools:
        """Rows where the coin could have fallen otherwise: eligible, and not forced."""
        return self.drawn_propensity < 1

    @cached_property
    def impossible_draws(self) -> Ints:
        """Where `propensity`, flattened, is 0."""
        return np.flatnonzero(self.propensity == 0)

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the episodes and their coins, whatever file format they came in."""
        digest = hashlib.sha256("\0".join(self.by_episode("episode")).encode())
        digest.update(self.offsets.astype("<i8").tobytes() + self.arm.astype("<i8").tobytes())
        return digest.hexdigest()

    def by_episode(self, column: str) -> pd.Series:
        return self.rows[column].iloc[self.offsets[:-1]].reset_index(drop=True)

    def family(self, family: str) -> list[str]:
        return [name for name in self.rows.columns if in_family(name, family)]

    @property
    def outcome_names(self) -> list[str]:
        """The primary outcome comes first."""
        primary = ["outcome"] if "outcome" in self.rows or "reward" in self.rows else []
        return primary + [name for name in self.family("outcome") if name != "outcome"]

    def outcome_name(self, asked: str | None = None) -> str:
        if not self.outcome_names:
            hint = " It has proximal results: use --estimand proximal." if self.family("proximal") else ""
            raise LogError(
                f"{self.source}: has no outcome or reward column. Name yours with --map THEIRS=outcome.{hint}"
            )
        return self.pick("outcome", self.outcome_names, asked)

    def pick(self, family: str, names: list[str], asked: str | None) -> str:
        """The member of a column family that was asked for, with or without its prefix, or the obvious one."""
        if asked is None:
            if family in names or len(names) == 1:
                return family if family in names else names[0]
            raise LogError(f"{self.source}: has several results ({listed(names)}). Pick one with --outcome.")
        found = find_name(asked, names) or find_name(f"{family}_{asked}", names)
        if found is None:
            raise LogError(f"{self.source}: has no {family} {shown(asked)}. {choices(asked, names)}")
        return found

    def rewards(self, outcome: str) -> Floats:
        """The outcome as it accrues, row by row; a terminal one falls on the last row."""
        if outcome not in self.rows:
            return self.rows["reward"].to_numpy()
        rewards = np.zeros(len(self.rows))
        rewards[self.offsets[1:] - 1] = self.by_episode(outcome)
        return rewards

    def outcomes(self, outcome: str) -> Floats:
        """One value per episode, NaN where it is missing."""
        return episode_sums(self.rewards(outcome), self.offsets)

    def readable(self, name: str) -> str:
        """The column that `name` means, provided that it was known before the coin."""
        found = find_name(name, self.rows.columns)
        if found is None:
            hint = choices(name, ["step", *self.features])
            raise LogError(f"{self.source}: has no feature {shown(name)}. {hint}")
        if found in self.left_out:
            raise LogError(f"{self.source}: {shown(found)} cannot be used, because {self.left_out[found]}")
        if found != "step" and has_role(found):
            raise LogError(
                f"{self.source}: {shown(found)} is not a feature known before the coin. "
                f"Use step or a feature: {listed(self.features, limit=15)}."
            )
        return found

    def chosen_features(self, names: Iterable[str] | None) -> tuple[str, ...]:
        if names is None:
            return self.features
        found = [self.readable(name) for name in as_names(names)]
        return tuple(sorted(set(found) - {"step"}, key=lambda name: (normalised(name), name)))

    @cached_property
    def covariates(self) -> pd.DataFrame:
        """All that a router may see."""
        return self.rows[[name for name in self.rows if name == "step" or self._is_feature(name)]]

    @cached_property
    def eligible_covariates(self) -> pd.DataFrame:
        return self.covariates if self.eligible.all() else self.covariates[self.eligible]

    def _is_feature(self, name: str) -> bool:
        return not has_role(name) and name not in self.left_out

    def select(self, episodes: Bools) -> "Log":
        """The episodes that are marked true, in the order in which `to_frame` has them."""
        keep = episodes[self.episode_of_row]
        return replace(
            self,
            rows=self.rows[keep].reset_index(drop=True),
            offsets=offsets_of(np.diff(self.offsets)[episodes]),
            propensity=self.propensity[keep],
        )

    def settled(self) -> "Log":
        """What can be analysed so far. Reviewed episodes finish later, so all that have finished are no fair sample."""
        if not self.unsettled:
            return self
        if not self._settled.n_episodes:
            raise LogError(f"{self.source}: its first episode is still running. Wait for it, or for its deadline.")
        if waiting := self.n_episodes - self._settled.n_episodes:
            warn(
                Code.RUNNING_EPISODES,
                f"{self.source}: {waiting:,} episodes are left out: the first that is running, and those after it.",
            )
        return self._settled

    @cached_property
    def _settled(self) -> "Log":
        return replace(self.select(~self.by_episode("episode").isin(self.unsettled).to_numpy()), unsettled=frozenset())

    def require_one_phase(self) -> None:
        phases = self.rows["phase"].unique() if "phase" in self.rows else []
        if len(phases) > 1 and not self.pools_phases:
            raise several_phases(self.source, phases)


def several_phases(source: str, phases: Collection[str]) -> LogError:
    return LogError(
        f"{source}: holds {len(phases)} phases ({listed(sorted(phases))}), which ran under different "
        "configurations. Pick one with --phase NAME, or pool them with --phase all."
    )
