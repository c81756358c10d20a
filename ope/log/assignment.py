"""Validation of the coin: who was eligible, what was drawn, and with what chance."""

import re

import numpy as np

from ope.arrays import Bools, Floats, Ints
from ope.diagnostics import Code, Diagnostic
from ope.errors import LogError, listed
from ope.log.parsing import Parser

MAX_ARMS = 32
_ROUNDING_PER_ARM = 0.005  # two decimals, as in 0.33, 0.33, 0.33


def read_assignment(parser: Parser) -> tuple[dict[str, Bools | Ints | Floats], Floats]:
    """The typed columns, and the [row, arm] propensities."""
    eligible = _read_eligible(parser)
    assigned = _read_assigned(parser, eligible)
    arm = np.where(eligible, assigned, 0)
    columns = {name: _read_chance(parser, name, eligible) for name in _chance_columns(parser)}
    propensity = _propensity_by_arm(parser, columns, arm, eligible)
    propensity[~eligible] = np.eye(propensity.shape[1])[0]
    drawn = propensity[np.arange(len(arm)), arm]
    parser.table.refuse(
        drawn == 0,
        lambda row: (
            f"arm {arm[row]} was drawn, but its logged probability is 0. Log the probability that the coin "
            "really had; `propensity` is the chance of arm 1, and `pscore` the chance of the arm drawn."
        ),
    )
    if "pscore" in columns and len(columns) > 1:
        parser.table.refuse(
            eligible & (np.abs(columns["pscore"] - drawn) > 2 * _ROUNDING_PER_ARM),
            lambda row: (
                f"pscore is {parser.cell('pscore', row)}, but the propensity gives the drawn arm "
                f"{drawn[row]:g}. Correct or remove one of them."
            ),
        )
    return {"eligible": eligible, "assigned": assigned, **columns}, propensity


def _read_eligible(parser: Parser) -> Bools:
    if "eligible" not in parser.cells:
        return np.ones(len(parser.cells), dtype=bool)
    values = parser.numbers("eligible", "true or false")
    parser.table.refuse(
        ~np.isin(values, (0, 1)),
        lambda row: f"eligible is {parser.cell('eligible', row)}. Write 1 where the coin was flipped, and 0 elsewhere.",
    )
    return values == 1


def _read_assigned(parser: Parser, eligible: Bools) -> Ints:
    parser.require("assigned", "holds the arm drawn")
    wanted = "an arm number (0 for control, 1 and up for treatments)"
    values = parser.numbers("assigned", wanted)
    values[~eligible & np.isnan(values)] = 0
    parser.table.refuse(
        ~np.isin(values, np.arange(MAX_ARMS)),
        lambda row: (
            f"assigned is {parser.cell('assigned', row)}, which is not {wanted} below {MAX_ARMS}. "
            "Correct it, or set eligible to 0 if no coin was flipped here."
        ),
    )
    outside = ~eligible & (values > 0)
    if outside.any():
        parser.concerns.append(
            Diagnostic(
                Code.ASSIGNED_BUT_INELIGIBLE,
                f"{parser.table.place(int(np.argmax(outside)))}: assigned is not 0 on an ineligible row ({outside.sum():,} "
                "such rows). They are taken as outside the trial, the same under every policy. To count them as "
                "mandatory reviews, make them eligible with propensity 1.",
            )
        )
    return values.astype(np.int64)


def _chance_columns(parser: Parser) -> list[str]:
    names = [name for name in parser.cells if re.fullmatch(r"propensity(_\d+)?|pscore", name)]
    if not names:
        parser.require("propensity", "holds the chance of review when the coin was flipped (it is never guessed)")
    return names


def _read_chance(parser: Parser, name: str, eligible: Bools) -> Floats:
    values = parser.numbers(name)

    def explain(row: int) -> str:
        if np.isnan(values[row]):
            cause = (
                "Log the probability that the coin had; it is never assumed. If there was no coin, set eligible to 0."
            )
        elif values[row] < 0:
            cause = "If it is a logarithm, log its exponential."
        else:
            cause = "If it is a percentage, add a % sign or divide by 100; if it is a weight, log its inverse."
        return f"{name} is {parser.cell(name, row)}, not a probability from 0 to 1. {cause}"

    parser.table.refuse(eligible & ~((values >= 0) & (values <= 1)), explain)
    return values


def _propensity_by_arm(parser: Parser, columns: dict[str, Floats], arm: Ints, eligible: Bools) -> Floats:
    numbered = [name for name in columns if name.startswith("propensity_")]
    if numbered:
        propensity = _from_numbered(parser, columns, numbered, eligible)
    elif "propensity" in columns:
        propensity = np.column_stack([1 - columns["propensity"], columns["propensity"]])
    else:
        propensity = from_pscore(columns["pscore"], arm, max(2, arm.max() + 1))
    parser.table.refuse(
        arm >= propensity.shape[1],
        lambda row: (
            f"assigned is {arm[row]}, but probabilities are logged for arms 0 to {propensity.shape[1] - 1} "
            "only. Number arms from 0, and give each its own column: propensity_0, propensity_1, ..."
        ),
    )
    return propensity


def from_pscore(pscore: Floats, arm: Ints, arms: int) -> Floats:
    undrawn = 1 - pscore if arms == 2 else np.where(pscore == 1, 0.0, np.nan)
    return np.where(arm[:, None] == np.arange(arms), pscore[:, None], undrawn[:, None])


def _from_numbered(parser: Parser, columns: dict[str, Floats], numbered: list[str], eligible: Bools) -> Floats:
    expected = [f"propensity_{k}" for k in range(max(2, len(numbered)))]
    if set(numbered) != set(expected) or "propensity" in columns:
        raise LogError(
            f"{parser.table.source}: has the probability columns {listed(columns)}. Give either `propensity` alone, "
            "or one column for every arm, numbered from propensity_0 with no gaps."
        )
    propensity = np.column_stack([columns[name] for name in expected])
    total = propensity.sum(axis=1)
    parser.table.refuse(
        eligible & (np.abs(total - 1) > _ROUNDING_PER_ARM * len(expected)),
        lambda row: (
            f"the arms' probabilities add up to {total[row]:g}, not 1. Log one for every arm, control included."
        ),
    )
    return propensity / np.where(eligible, total, 1)[:, None]
