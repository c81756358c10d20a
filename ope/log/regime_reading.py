"""Give a validated log its regimes, from the user's policies or from its `regime_probabilities` column."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
from pydantic import BaseModel, Field, ValidationError

from ope.arms import MAX_ARMS
from ope.arrays import Bools, Ints, at_arm
from ope.errors import LogError, PolicyError, choices, listed, shown
from ope.files.cells import cell_text
from ope.files.table import Table
from ope.log.assignment import ROUNDING_PER_ARM
from ope.log.model import Log
from ope.log.parsing import Parser
from ope.log.regimes import PROBABILITIES, REGIME, Regimes, shares_of
from ope.log.rounding import undo_rounding
from ope.log.targets import columns_read, target_probabilities
from ope.policy import Logged, Policy

MAX_REGIMES = 1000
_NOT_A_FEATURE = "it names the episode's regime, which is drawn at random and says nothing about a call."

Refuse = Callable[[Bools, Callable[[int], str]], None]  # takes a mask of the log's rows, and the message for a row


class _Cell(BaseModel):
    """One cell of `regime_probabilities`."""

    probabilities: dict[str, list[float]] = Field(min_length=1, max_length=MAX_REGIMES)
    reads: tuple[str, ...]


def check_regimes(regimes: Mapping[str, Policy] | None) -> dict[str, Policy] | None:
    """Return the user's `regimes` argument with its names as text, or raise `PolicyError`."""
    if regimes is None:
        return None
    if not isinstance(regimes, Mapping) or not 1 <= len(regimes) <= MAX_REGIMES:
        raise PolicyError(f"regimes must map from 1 to {MAX_REGIMES:,} names to policies, as `design.regimes` does.")
    if any(isinstance(policy, Logged) for policy in regimes.values()):
        raise PolicyError("A regime cannot be 'logged'. Give the policy that its episodes really followed.")
    by_text = {cell_text(name): policy for name, policy in regimes.items()}
    if len(by_text) < len(regimes):
        raise PolicyError(f"Two of the regimes {listed(map(str, regimes))} have the same name. Rename one.")
    return by_text


def attach_regimes(log: Log, table: Table, policies: Mapping[str, Policy] | None) -> Log:
    """Return the log with its regimes, and with their mixture as its logging policy.

    Args:
        log: The log. It is returned unchanged if no `policies` are given and it stores no regimes.
        table: The cells that it was read from, so that an error can name a row of the file.
        policies: The regimes that the user gave. They replace any that are stored.
    """
    stored = log.rows.get(PROBABILITIES)
    if policies is None and stored is None:
        return log
    log = replace(
        log, features=tuple(name for name in log.features if name != REGIME), left_out={REGIME: _NOT_A_FEATURE}
    )

    def refuse(bad: Bools, explain: Callable[[int], str]) -> None:
        if bad.any():
            count = f" ({bad.sum():,} of {len(bad):,} rows are affected.)" if bad.sum() > 1 else ""
            row = int(np.argmax(bad))
            raise LogError(f"{table.place(_position_in(table, log, row))}: {explain(row)}{count}")

    if policies is not None:
        of_episode = _regime_of_episodes(log, list(policies), refuse)
        regimes, log = _from_policies(log, policies, of_episode)
    elif stored is not None and (read := _from_column(log, stored, refuse)):
        regimes = read
    else:  # the column stays, so that the log can be written out whole
        return log
    _check_rows(log, regimes, refuse)
    return replace(log, rows=log.rows.drop(columns=PROBABILITIES, errors="ignore")).with_regimes(regimes)


def _position_in(table: Table, log: Log, row: int) -> int:
    """Return the position in the table of one of the log's rows. Validation has sorted them."""
    parser = Parser(table)
    matches = (parser.labels("episode") == log.rows["episode"].iloc[row]).to_numpy()
    if "step" in table.cells:
        matches = matches & (parser.numbers("step") == log.rows["step"].iloc[row])
    return int(np.argmax(matches))


def _regime_of_episodes(log: Log, names: list[str], refuse: Refuse) -> Ints:
    """Return the index in `names` of each episode's regime, shape [episodes]."""
    labels = log.rows[REGIME]
    refuse(
        labels.isna().to_numpy(), lambda _: "regime is empty on every row of this episode. Name the one that it ran."
    )
    codes = labels.cat.set_categories(names).cat.codes.to_numpy(np.int64)
    refuse(
        codes < 0,
        lambda row: (
            f"regime is {shown(labels.iloc[row])}, which is not one of the regimes. {choices(labels.iloc[row], names)} "
            "Correct it, or add its policy with --regime NAME=POLICY."
        ),
    )
    return codes[log.offsets[:-1]]


def _check_rows(log: Log, regimes: Regimes, refuse: Refuse) -> None:
    """Refuse a row that its regime could not have produced."""
    own = regimes.own_probabilities(log.episode_of_row)
    in_table = log.arm < own.shape[1]
    drawn = at_arm(own, log.arm * in_table) * in_table

    def name(row: int) -> str:
        return shown(log.rows[REGIME].iloc[row])

    refuse(
        drawn == 0,
        lambda row: (
            f"assigned is {log.arms[log.arm[row]]!r}, but the regime {name(row)} never chooses that arm on such a row. "
            "Give the policy that really ran, and the features as it saw them. If it was not asked here, set eligible "
            "to 0."
        ),
    )
    if log.family("propensity") or "pscore" in log.rows:
        refuse(
            np.abs(drawn - log.drawn_propensity) > ROUNDING_PER_ARM * log.n_arms,
            lambda row: (
                f"the logged probability of the arm is {log.drawn_propensity[row]:g}, but the regime {name(row)} gives "
                f"it {drawn[row]:g}. Log the regime's own probabilities and not its share, or remove the column."
            ),
        )


def _from_policies(log: Log, policies: Mapping[str, Policy], of_episode: Ints) -> tuple[Regimes, Log]:
    """Apply each policy to every row. Also returns the log, with any rounding of its features undone."""
    reads = set[str]().union(*(_columns_read(name, policy, log) for name, policy in policies.items()))
    if log.arm_names is None:
        n_arms = max(log.n_arms, *(_arms_of(name, policy, log) for name, policy in policies.items()))
        log = replace(log, propensity=np.pad(log.propensity, [(0, 0), (0, n_arms - log.n_arms)]))

    # Each policy is applied twice, first to find the patterns and then to fill them in. Keeping its answers would take
    # gigabytes for a hundred regimes.
    hashes, own_regime = np.zeros(len(log.rows), dtype=np.uint64), of_episode[log.episode_of_row]
    for k, (name, policy) in enumerate(policies.items()):
        probabilities = target_probabilities(name, policy, log)
        own_rows = np.flatnonzero(own_regime == k)
        if not probabilities[own_rows, log.arm[own_rows]].all():
            repaired = undo_rounding(log, name, policy, own_regime == k)
            already_repaired = any(each.subject == name for each in log.warnings)
            if repaired is not log and not already_repaired:
                return _from_policies(repaired, policies, of_episode)  # the earlier regimes may read those features too
        for column in probabilities.T[1:]:
            hashes = hashes * np.uint64(1_000_003) ^ pd.util.hash_array(column)
    pattern, distinct = pd.factorize(hashes)
    example = np.empty(len(distinct), dtype=np.int64)
    example[pattern] = np.arange(len(pattern))  # one row of each pattern
    table = np.stack([target_probabilities(name, policy, log)[example] for name, policy in policies.items()], axis=1)
    shares = shares_of(of_episode, len(policies))
    return Regimes(tuple(policies), shares, of_episode, pattern, table, tuple(sorted(reads))), log


def _arms_of(name: str, policy: Policy, log: Log) -> int:
    """Return the number of arms that a regime gives probabilities for. It may have one that the log never drew."""
    try:
        answer = np.asarray(policy.probabilities(log.eligible_covariates.head(1).assign(episode=0)))
    except LogError as cause:
        raise PolicyError(f"{log.source}: the regime {shown(name)}: {cause}") from None
    return min(answer.shape[1], MAX_ARMS) if answer.ndim == 2 else 0  # `target_probabilities` refuses any other shape


def _columns_read(name: str, policy: Policy, log: Log) -> set[str]:
    """Return the columns that a regime reads, or raise a `PolicyError` that names it."""
    if not isinstance(policy, Policy):
        raise PolicyError(f"The regime {shown(name)} is not a policy. Make one from text with policies.rule(...).")
    try:
        return columns_read(policy, log)
    except LogError as cause:
        raise PolicyError(f"The regime {shown(name)}: {cause}") from None


def _from_column(log: Log, column: pd.Series, refuse: Refuse) -> Regimes | None:
    """Read the stored regimes. Returns None if the column is empty, or if unpooled phases ran different regimes."""
    column = column.cat.remove_unused_categories()
    pattern, cells = column.cat.codes.to_numpy(np.int64), list(map(_parse_cell, column.cat.categories))
    fix = "Restore the column, or remove it and give each regime with --regime NAME=POLICY."
    damaged = np.array([cell is None for cell in cells] + [False])[pattern]  # the last entry is for an empty cell
    refuse(damaged, lambda _: f"{PROBABILITIES} does not hold each regime's probabilities. {fix}")
    if not (valid := [cell for cell in cells if cell is not None]):
        if log.family("propensity") or "pscore" in log.rows:
            return None
        raise LogError(f"{log.source}: {PROBABILITIES} is empty, and there are no propensities. {fix}")

    shapes = [{name: len(row) for name, row in cell.probabilities.items()} for cell in valid]
    differs = np.array([shape != shapes[0] for shape in shapes] + [True])[pattern]
    if differs.any() and "phase" in log.rows and log.rows["phase"].nunique() > 1:
        if not log.pools_phases:
            return None  # `check` can still describe the log, and every other analysis asks for one phase
        raise LogError(
            f"{log.source}: its phases ran different regimes, so they cannot be pooled. Pick one with --phase."
        )
    refuse(differs, lambda _: f"{PROBABILITIES} is empty, or does not list the same regimes as on other rows. {fix}")

    names = list(shapes[0])
    table = np.array([[cell.probabilities[name] for name in names] for cell in valid])
    reads = {name for cell in valid for name in cell.reads}
    of_episode = _regime_of_episodes(log, names, refuse)
    return Regimes(tuple(names), shares_of(of_episode, len(names)), of_episode, pattern, table, tuple(sorted(reads)))


def _parse_cell(text: str) -> _Cell | None:
    """Return a cell of `regime_probabilities`, or None if it is not valid."""
    try:
        cell = _Cell.model_validate_json(text)
        table = np.array(list(cell.probabilities.values()))
    except (ValidationError, ValueError):
        return None
    is_valid = 2 <= table.shape[1] <= MAX_ARMS and table.min() >= 0 and np.allclose(table.sum(axis=1), 1)
    return cell if is_valid else None
