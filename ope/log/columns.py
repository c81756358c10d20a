"""The roles of a log's columns. Any column without a role is a feature."""

import functools
import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from ope.errors import LogError, choices, shown
from ope.files.cells import as_numbers
from ope.files.names import find_name, normalised
from ope.files.table import Table

_DESIGN = r"episode|step|task|phase|eligible|propensity(_\d+)?|pscore|shadow_pick|regime_block|regime_probabilities"
_POST_TREATMENT = r"assigned|outcome(_.+)?|reward|proximal(_.+)?|cost_.+|shadow_verdict(_\d+)?|verdict|executed|post_.+"


# A live trial checks every feature at every decision. That takes 0.1 microseconds with the cache, and 4 without.
@functools.lru_cache(maxsize=1024)  # noqa: TID251
def has_role(name: str) -> bool:
    """Return whether a column of this name, in any spelling, has a fixed meaning and so is not a feature."""
    return re.fullmatch(f"{_DESIGN}|{_POST_TREATMENT}", normalised(name), re.DOTALL) is not None


def in_family(name: str, family: str) -> bool:
    """Return whether `name` is `family` or has it as a prefix, as `outcome` and `outcome_score` do for "outcome"."""
    return name == family or name.startswith(family + "_")


def rename_columns(table: Table, mapping: Mapping[str, str]) -> Table:
    """Return the table with stepin's column names.

    The user's renames in `mapping` are applied first. Then each column that has a role gets its standard spelling, so
    that "Shadow Verdict" becomes `shadow_verdict`. A first column that only numbers the rows is dropped.
    """
    names = {name: name for name in table.cells.columns}
    for theirs, ours in mapping.items():
        found = find_name(theirs, names)
        if found is None:
            backwards = has_role(theirs) and find_name(ours, names) is not None
            hint = f"Write the file's name first: --map {ours}={theirs}." if backwards else choices(theirs, names)
            raise LogError(f"{table.source}: has no column {shown(theirs)} to map. {hint}")
        names[found] = ours.strip()
    origins: dict[str, str] = {}
    for theirs, ours in names.items():
        ours = normalised(ours) if has_role(ours) else ours
        if ours in origins:
            raise LogError(
                f"{table.source}: columns {shown(origins[ours])} and {shown(theirs)} would both be {shown(ours)}. "
                "Give one of them another name with --map THEIRS=OURS."
            )
        origins[ours] = theirs
    cells = table.cells.set_axis(list(origins), axis=1)
    return replace(table, cells=cells.iloc[:, 1:] if _starts_with_index(cells) else cells)


def _starts_with_index(cells: pd.DataFrame) -> bool:
    """Return whether the first column only numbers the rows, under a name that pandas or R gives an index."""
    if cells.empty or cells.columns[0] not in ("index", "level_0", "X", "rowid"):
        return False
    numbers = np.sort(as_numbers(cells.iloc[:, 0]).values)
    return bool(numbers[0] in (0, 1) and (np.diff(numbers) == 1).all())
