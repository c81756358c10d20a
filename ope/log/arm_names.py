"""Named arms. A `Log` numbers its arms, so this module translates a table's names to numbers, and back again."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from ope.arms import MAX_ARMS, Arm, Arms
from ope.arrays import Bools
from ope.diagnostics import Code
from ope.errors import LogError, choices, listed, shown
from ope.files.cells import as_numbers, cell_text, parse_number, spelling_warning
from ope.files.names import find_name
from ope.files.table import Table
from ope.log.parsing import Parser
from ope.log.regimes import PROBABILITIES

CONTROL = "control_arm"  # the column in which a table may name its own control
_PER_ARM = {"propensity": r"propensity[\s_.-](.+)", "shadow_verdict": r"shadow[\s_.-]?verdict[\s_.-](.+)"}


def read_arm_names(parser: Parser, eligible: Bools, control: Arm | None) -> Arms | None:
    """Return the arms, with the control first and the others in sorted order, or None if they are numbered."""
    source = parser.table.source
    assigned = parser.cells["assigned"][eligible] if eligible.any() else parser.cells["assigned"]
    if not _has_names(assigned, control is not None or CONTROL in parser.cells):
        if control is not None and cell_text(control) != "0":
            raise LogError(f"{source}: its arms are numbered, so its control is arm 0. Leave out --control.")
        return None
    drawn = parser.labels("assigned")[eligible].dropna().unique().tolist()
    if len(drawn) > MAX_ARMS:
        raise LogError(f"{source}: assigned has {len(drawn):,} values, and the limit is {MAX_ARMS:,} arms. Merge some.")
    names = sorted({*drawn, *_columns_by_arm(parser.table, "propensity", drawn)})
    if not 2 <= len(names) <= MAX_ARMS:
        raise LogError(
            f"{source}: names {len(names):,} arms ({listed(names)}), but needs from 2 to {MAX_ARMS:,}. Give each arm "
            "that could have been drawn a column propensity_NAME."
        )
    if message := spelling_warning(names, "assigned"):
        parser.warn(Code.SIMILAR_SPELLINGS, f"{source}: {message}")
    first = _control(parser, control, names)
    return Arms([first, *(name for name in names if name != first)])


def _has_names(assigned: pd.Series, is_expected: bool) -> bool:
    """Return whether the column holds names. A word among numbers is more likely a mistake, and is refused as one."""
    if pd.api.types.is_numeric_dtype(assigned):
        return False
    distinct = pd.Series(assigned.map(cell_text).unique() if assigned.dtype == object else assigned.unique())
    words = as_numbers(distinct, letters=True).unreadable.sum()
    return bool(words and (is_expected or words > np.isfinite(as_numbers(distinct).values).sum()))


def _control(parser: Parser, asked: Arm | None, names: list[str]) -> str:
    """Return the control that the user asked for, or else the one that the table names, or else the first."""
    source = parser.table.source
    stored = parser.labels(CONTROL).dropna().unique().tolist() if CONTROL in parser.cells else []
    if asked is None and len(stored) > 1:
        raise LogError(f"{source}: {CONTROL} has several values ({listed(stored)}). Pick one with --control.")
    if asked is None and not stored and (bare := [name for name in _PER_ARM if name in parser.cells]):
        raise LogError(
            f"{source}: its arms have names ({listed(names)}), so it is not clear which of them `{bare[0]}` belongs "
            f"to. Name the other one, the control, with --control NAME, or rename the column {bare[0]}_NAME."
        )
    own = stored[0] if stored else names[0]
    control = own if asked is None else cell_text(asked)
    if control not in names:
        raise LogError(f"{source}: has no arm {shown(control)} to be the control. {choices(control, names)}")
    if control != own and PROBABILITIES in parser.cells:
        raise LogError(f"{source}: its regimes were stored with the control {shown(own)}. Leave out --control.")
    return control


def _columns_by_arm(table: Table, family: str, names: list[str]) -> dict[str, str]:
    """Return the table's columns of the form FAMILY_NAME, by arm. A NAME may be another spelling of one of `names`."""
    known, columns = set(names), dict[str, str]()
    for column in table.cells.columns:
        if match := re.fullmatch(_PER_ARM[family], column, re.IGNORECASE | re.DOTALL):
            name = match[1] if match[1] in known else find_name(match[1], names) or match[1]
            if columns.setdefault(name, column) != column:
                raise LogError(
                    f"{table.source}: both {shown(columns[name])} and {shown(column)} belong to the arm {shown(name)}. "
                    "Spell each as `assigned` does."
                )
    return columns


def with_numbered_arms(parser: Parser, eligible: Bools, arms: Arms) -> Table:
    """Return the table with each arm's number in place of its name, in `assigned`, `executed` and column names."""
    table, names = parser.table, list(map(str, arms))
    propensities, verdicts = (_columns_by_arm(table, family, names) for family in _PER_ARM)
    if propensities and (lacking := [name for name in names if name not in propensities]):
        raise LogError(
            f"{table.source}: has no column {shown('propensity_' + lacking[0], 200)}, although it has one for "
            f"{listed(propensities, 3)}. Give every arm one, spelled as in `assigned`, or give only `pscore`."
        )
    if "propensity" in table.cells and not propensities and len(arms) > 2:
        raise LogError(
            f"{table.source}: has {len(arms):,} arms, and one `propensity` column can describe only two. Give each arm "
            "a column propensity_NAME. If it is the probability of the arm drawn, use --map propensity=pscore."
        )
    renames = {}
    for family, columns in (("propensity", propensities), ("shadow_verdict", verdicts)):
        for name, column in columns.items():
            if name not in arms:
                raise LogError(f"{table.source}: {shown(column)} names no arm. {choices(name, names)}")
            renames[column] = f"{family}_{arms.position(name)}"
    if names[0] in verdicts:
        raise LogError(
            f"{table.source}: has shadow verdicts for {shown(names[0])}, which is the control. Name the arm that makes "
            "no review with --control."
        )

    def numbers(column: str) -> np.ndarray:
        position = parser.labels(column).cat.set_categories(names).cat.codes.to_numpy()
        return np.where(position < 0, np.nan, position)

    numbered = {"assigned": numbers("assigned")}
    parser.refuse(
        "assigned",
        eligible & np.isnan(numbered["assigned"]),
        f"which is not one of the arms ({listed(names, 4)}). Correct it, or set eligible to 0 if no arm was drawn.",
    )
    if "executed" in table.cells and any(parse_number(cell_text(cell)) is None for cell in table.cells["executed"]):
        numbered["executed"] = numbers("executed")
    cells = table.cells.drop(columns=CONTROL, errors="ignore").rename(columns=renames).assign(**numbered)
    return replace(table, cells=cells, spellings={ours: theirs for theirs, ours in renames.items()})


def with_named_arms(rows: pd.DataFrame, arms: Arms) -> pd.DataFrame:
    """Undo `with_numbered_arms`. Every column then says which arm it belongs to, so the rows need no `control=`."""
    if "propensity" in rows:
        rows = rows.assign(propensity_0=1 - rows["propensity"]).rename(columns={"propensity": "propensity_1"})
    renames = {f"{family}_{k}": f"{family}_{name}" for family in _PER_ARM for k, name in enumerate(arms)}
    renames["shadow_verdict"] = f"shadow_verdict_{arms[1]}" if len(arms) == 2 else "shadow_verdict"
    named = {}
    for column in ("assigned", "executed"):
        if column in rows and rows[column].dropna().isin(range(len(arms))).all():
            named[column] = pd.Categorical.from_codes(rows[column].fillna(-1).astype(int), pd.Index(arms, dtype="str"))
    control = pd.Categorical.from_codes(np.zeros(len(rows), dtype=int), pd.Index(arms[:1], dtype="str"))
    return rows.rename(columns=renames).copy().assign(**named, **{CONTROL: control})
