"""Public data that the benchmarks read from a folder beside the checkout. docs/benchmarks.md gives the sources."""

from pathlib import Path

import pandas as pd

FOLDER = Path(__file__).resolve().parents[2] / "shared" / "data"


def read(name: str) -> pd.DataFrame:
    if not (path := FOLDER / f"{name}.parquet").exists():
        raise SystemExit(f"This benchmark needs {path.name} in ../shared/data.")
    return pd.read_parquet(path)
