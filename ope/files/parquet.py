"""Read Parquet files, whole or by row group."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from ope.errors import LogError
from ope.files.limits import MAX_CELLS
from ope.files.table import check_width


def is_parquet(path: Path) -> bool:
    """Return whether `path` is a readable file that starts like Parquet or is named .parquet."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"PAR1" or path.suffix.lower() == ".parquet"
    return False


def read_parquet(path: Path, groups: range | None = None, columns: list[str] | None = None) -> pd.DataFrame:
    """Return these row groups and columns of a file; by default, all of them."""
    with _open_parquet(path) as file:
        check_width(str(path), file.metadata.num_columns)
        rows = file.metadata.num_rows if groups is None else sum(file.metadata.row_group(k).num_rows for k in groups)
        check_cells(path, rows, file.metadata.num_columns)
        table = file.read(columns) if groups is None else file.read_row_groups(groups, columns, use_threads=False)
        return table.to_pandas(integer_object_nulls=True, ignore_metadata=groups is not None)


def check_cells(path: Path, rows: int, columns: int) -> None:
    """Raise LogError if a Parquet table of this shape is too large to hold in memory."""
    if rows * columns > MAX_CELLS:
        raise LogError(
            f"{path}: {rows:,} rows are over the limit of {MAX_CELLS:,} cells in memory. Take a sample of its "
            "episodes, or save it in smaller row groups, which stepin evaluate can score a few at a time."
        )


def row_group_sizes(path: Path) -> list[int]:
    """Return the number of rows in each row group, without reading the rows."""
    with _open_parquet(path) as file:
        return [file.metadata.row_group(k).num_rows for k in range(file.metadata.num_row_groups)]


@contextmanager
def _open_parquet(path: Path) -> Iterator[Any]:
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            yield file
    except FileNotFoundError:
        raise LogError(f"{path}: there is no such file. On a cluster, every worker must see it at this path.") from None
    except (OSError, pa.ArrowException) as cause:
        raise LogError(f"{path}: is not a complete Parquet file ({cause}). Copy or export it again.") from None
