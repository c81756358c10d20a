"""Features of any kind to a numeric matrix."""

import numpy as np
import pandas as pd

from ope.arrays import Floats

MAX_LEVELS, LEAST_ROWS_PER_LEVEL = 32, 20
_OUTLIER_SDS = 4


def encode(features: pd.DataFrame) -> Floats:
    """Standardized numbers, and indicators for gaps and for text values seen on enough rows.

    Ids and free text have no such value, so they drop out.
    """
    columns: list[Floats] = []
    for _, column in features.items():
        if isinstance(column.dtype, pd.CategoricalDtype):
            codes = column.cat.codes.to_numpy()
            counts = np.bincount(codes[codes >= 0])
            indicators = [codes == code for code in np.argsort(-counts, kind="stable")[:MAX_LEVELS]]
            missing = codes < 0
        else:
            values = column.to_numpy(dtype=float)
            indicators, missing = [], ~np.isfinite(values)
            known = values[~missing]
            if known.size and np.ptp(known) > 0:
                standard = np.where(missing, 0.0, (values - known.mean()) / known.std())
                columns.append(np.clip(standard, -_OUTLIER_SDS, _OUTLIER_SDS))
        for indicator in [*indicators, missing]:
            if LEAST_ROWS_PER_LEVEL <= indicator.sum() <= len(indicator) - LEAST_ROWS_PER_LEVEL:
                columns.append(indicator.astype(float))
    return np.column_stack(columns) if columns else np.empty((len(features), 0))
