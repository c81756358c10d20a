"""Tables from `stepin bench`, for the built-in estimators."""

import pandas as pd

from stepin import bench
from stepin.bench.running import PRESETS


def standings() -> pd.DataFrame:
    """Rank the full preset's estimators on the quick preset's settings."""
    table = bench.run(PRESETS["full"].estimators, repeats=10).standings().drop(columns=["seconds", "crashed"])
    table["verdicts"] = table["verdicts"].map({True: "yes", False: "no"})
    return table.rename(columns=lambda name: name.replace("_", " "))


def settings() -> pd.DataFrame:
    """Give the RMSE, coverage and unflagged misses of `auto` and `dr` in every setting."""
    table = bench.run(["auto", "dr"], preset="full", repeats=60).to_frame()
    cells = [
        f"{row.rmse:.3f} / {row.coverage:.0%} / {row.unflagged_misses:.0%}".replace("nan%", "-")
        for row in table.itertuples()
    ]
    column = table["estimator"] + table["verdicts"].map({True: ", verdicts", False: ", none"})
    return (
        table.assign(cell=cells, column=column)
        .pivot_table("cell", ["scenario", "level"], "column", "first", sort=False)
        .reset_index()
    )
