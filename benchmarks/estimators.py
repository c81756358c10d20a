"""`stepin bench` on our own estimators."""

import pandas as pd

from stepin import bench
from stepin.bench.running import PRESETS


def standings() -> pd.DataFrame:
    table = bench.run(PRESETS["full"].estimators, repeats=10).standings().drop(columns=["seconds", "crashed"])
    return table.assign(verdicts=table["verdicts"].map({True: "yes", False: "no"})).rename(
        columns=lambda c: c.replace("_", " ")
    )


def settings() -> pd.DataFrame:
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
