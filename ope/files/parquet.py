"""Parquet files, whole or in part."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd

from ope.errors import LogError
from ope.files.limits import MAX_CELLS
from ope.files.table import check_width


def is_parquet(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"PAR1" or path.suffix.lower() == ".parquet"
    return False


def read_parquet(path: Path, groups: range | None = None, columns: list[str] | None = None) -> pd.DataFrame:
    with _opened(path) as file:
        check_width(str(path), file.metadata.num_columns)
        rows = file.metadata.num_rows if groups is None else sum(file.metadata.row_group(k).num_rows for k in groups)
        check_cells(path, rows, file.metadata.num_columns)
        table = file.read(columns) if groups is None else file.read_row_groups(groups, columns, use_threads=False)
        return table.to_pandas(integer_object_nulls=True, ignore_metadata=groups is not None)


def check_cells(path: Path, rows: int, columns: int) -> None:
    if rows * columns > MAX_CELLS:
        raise LogError(
            f"{path}: {rows:,} rows are over the limit of {MAX_CELLS:,} cells in memory. Take a sample of its "
            "episodes; stepin evaluate can score all of them, if they are in smaller row groups."
        )


def row_group_sizes(path: Path) -> list[int]:
    with _opened(path) as file:
        return [file.metadata.row_group(k).num_rows for k in range(file.metadata.num_row_groups)]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import pyarrow as pa
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            yield file
    except FileNotFoundError:
        raise LogError(f"{path}: there is no such file. On a cluster, every worker must see it at this path.") from None
    except (OSError, pa.ArrowException) as cause:
        raise LogError(f"{path}: is not a whole Parquet file ({cause}). Copy or export it again.") from None
