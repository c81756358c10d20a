"""Features of the arms, such as a model's size or family, through which similar arms share what is learned."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from ope.arms import Arms
from ope.arrays import Floats
from ope.diagnostics import Code
from ope.errors import InputError, listed, shown, warn
from ope.files.names import find_name
from ope.files.reading import from_frame, read_table
from ope.log.parsing import Parser
from policies.learning.tuning import LEARNING

ArmFeatures: TypeAlias = pd.DataFrame | Mapping[Any, Any] | str | PathLike[str]


def read_arm_features(given: ArmFeatures | None, arms: Arms) -> Floats:
    """Return each treatment's standardized features minus the control's, shape [treatments, columns].

    Text becomes indicators. Beyond `LEARNING.max_arm_features` columns, only the principal components are kept.
    """
    if given is None:
        return np.zeros((len(arms) - 1, 0))
    parser = _parser_of(given)
    if (key := find_name("arm", parser.cells.columns)) is None or parser.cells.shape[1] < 2:
        raise InputError(f"{parser.table.source}: needs a column `arm` with each arm's name, and one for each feature.")
    names = parser.labels(key)
    parser.refuse(key, names.duplicated().to_numpy(), "as on an earlier row. Give each arm one row.")
    rows = pd.Index(names.astype("str")).get_indexer(list(map(str, arms)))
    if lacking := [arm for arm, row in zip(arms, rows, strict=True) if row < 0]:
        raise InputError(f"{parser.table.source}: has no row for {listed(lacking)}. Give one to every arm.")

    columns = {name: parser.numbers_or_text(name) for name in parser.cells.columns.drop(key)}
    for diagnostic in parser.diagnostics:
        warn(diagnostic.code, diagnostic.message)
    for name, column in columns.items():
        if isinstance(column, pd.Series) and len(arms) > 2 and column.iloc[rows].is_unique:
            warn(
                Code.UNUSED_FEATURE,
                f"{parser.table.source}: {name} is read as categories, like {shown(column.iloc[rows[0]])}, and no "
                "two arms share one, so it cannot say which are alike. If it holds numbers, write them plainly.",
            )
    table = pd.get_dummies(pd.DataFrame(columns, parser.cells.index).iloc[rows], dtype=float).replace(
        [np.inf, -np.inf], np.nan
    )
    standard = ((table - table.mean()) / table.std()).dropna(axis="columns", how="all").fillna(0).to_numpy()
    if standard.shape[1] > LEARNING.max_arm_features:
        components = np.linalg.svd(standard, full_matrices=False)[0][:, : LEARNING.max_arm_features]
        standard = components * np.sqrt(len(arms))
    return standard[1:] - standard[0]


def _parser_of(given: ArmFeatures) -> Parser:
    if isinstance(given, (str, PathLike)):
        return Parser(read_table(Path(given), lambda name: False, None))
    if isinstance(given, Mapping):
        given = pd.DataFrame.from_dict(dict(given), orient="index")
    if not isinstance(given, pd.DataFrame):
        raise InputError(f"arm_features is {shown(given)}. Give a table with a row for each arm, or a dict by arm.")
    has_names = find_name("arm", map(str, given.columns)) is not None
    table = given if has_names else given.rename_axis("arm").reset_index()
    return Parser(from_frame("arm_features", table.rename(columns=str)))
