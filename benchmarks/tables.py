"""Markdown output for the benchmarks."""

import pandas as pd


def markdown(table: pd.DataFrame, digits: int = 3) -> str:
    def cell(value: object) -> str:
        return "" if pd.isna(value) else f"{value:.{digits}f}" if isinstance(value, float) else str(value)

    rows = [list(table.columns), ["---"] * table.shape[1], *table.astype(object).to_numpy().tolist()]
    return "\n".join("| " + " | ".join(map(cell, row)) + " |" for row in rows)
