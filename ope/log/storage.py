"""Write logs as single files or as trial folders, and read trial folders back."""

import hashlib
import json
import platform
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from ope.diagnostics import Code, Diagnostic
from ope.errors import LogError, listed, shown, too_new, warn
from ope.files.parquet import check_cells, read_parquet, row_group_sizes
from ope.files.reading import from_frame
from ope.files.spreadsheets import refuse_formulas
from ope.files.table import Table
from ope.files.text import read_text
from ope.files.writing import staged
from ope.log.model import Log

FORMAT = "stepin-trial"
FORMAT_VERSION = 2  # version 2 added the columns of regimes, and the optional key "lower_is_better"
_FILE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")


def is_trial_folder_path(path: Path) -> bool:
    """Return whether `write_log` would write a trial folder at this path, and not a single file."""
    return path.suffix.lower() not in _FILE_SUFFIXES


def write_log(log: Log, path: str | Path, *, overwrite: bool = False) -> None:
    """Write a log to disk. The output appears complete, or not at all.

    Only a trial folder records the log's configuration and which outcomes are lower-is-better. Writing a log that
    declares a direction to a single file gives a `LogWarning`.

    Args:
        log: The log to write.
        path: A .csv, .tsv, .jsonl or .parquet file, or else the name of a trial folder.
        overwrite: Whether to replace an existing output. Other files in an existing folder are left alone.

    Returns:
        None.

    Raises:
        InputError: If the path is taken or cannot be written, or if a CSV or TSV file would hold text that a
            spreadsheet would run as a formula.

    Examples:
        >>> import ope
        >>> import pandas as pd
        >>> rows = pd.DataFrame({"episode": [1, 2], "assigned": [0, 1], "propensity": 0.5, "outcome_errors": [3, 1]})
        >>> ope.write_log(ope.read_log(rows, lower_is_better=["errors"]), "saved_trial", overwrite=True)
        >>> ope.read_log("saved_trial").lower_is_better
        ('outcome_errors',)
    """
    # Columns of whole numbers are written as 1 and 0, not as 1.0 or True.
    rows = log.to_frame()
    numbers = rows.select_dtypes(["float", "bool"]).astype(float)
    whole = ((numbers == numbers.round()) & (numbers.abs() < 2**53)).all()
    config = {key: value for key, value in log.config.items() if key != "lower_is_better"}
    if log.lower_is_better:
        config["lower_is_better"] = list(log.lower_is_better)
    write_parts([rows.astype(dict.fromkeys(whole.index[whole], int))], Path(path), config, overwrite)
    if log.lower_is_better and not is_trial_folder_path(Path(path)):
        warn(
            Code.DIRECTION_NOT_STORED,
            f"{path}: this format cannot record that lower is better for {listed(log.lower_is_better)}. Declare it "
            "again with --lower-is-better when you read the file, or write a trial folder, which records it.",
        )


def write_parts(parts: Iterable[pd.DataFrame], path: Path, config: Mapping[str, Any], overwrite: bool) -> None:
    """Write a log one part at a time, so that only one is in memory. All must have the same columns and types."""
    if (suffix := path.suffix.lower()) in (".xlsx", ".xls", ".gz", ".json", ".db", ".zip"):
        raise LogError(f"{path}: a log is not written as {suffix}. Use {', '.join(_FILE_SUFFIXES)}, or a folder.")
    with staged(path, overwrite, folder=is_trial_folder_path(path)) as draft:
        if is_trial_folder_path(path):
            _write_folder(parts, config, draft)
        elif suffix == ".parquet":
            _write_parquet(parts, draft)
        else:
            with draft.open("w", encoding="utf-8", newline="") as file:
                for k, rows in enumerate(parts):
                    if suffix == ".jsonl":
                        records = rows.astype(object).where(rows.notna(), None).to_dict("records")
                        file.writelines(json.dumps(record) + "\n" for record in records)
                    else:
                        refuse_formulas(rows, path)
                        rows.to_csv(file, index=False, header=k == 0, sep="\t" if suffix == ".tsv" else ",")


def _write_parquet(parts: Iterable[pd.DataFrame], path: Path) -> None:
    import pyarrow.parquet as pq

    writer = None
    with ExitStack() as stack:
        for rows in parts:
            table = pa.Table.from_pandas(rows, preserve_index=False, nthreads=1)
            if writer is None:  # a later part may have more categories than the first part's index type can hold
                wide = [
                    field.with_type(pa.dictionary(pa.int32(), field.type.value_type))
                    if pa.types.is_dictionary(field.type)
                    else field
                    for field in table.schema
                ]
                writer = stack.enter_context(pq.ParquetWriter(path, pa.schema(wide, table.schema.metadata)))
            writer.write_table(table.cast(writer.schema))


def _config_hash(config: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()


def _write_folder(parts: Iterable[pd.DataFrame], config: Mapping[str, Any], folder: Path) -> None:
    part = "rows-00000.parquet"
    _write_parquet(parts, folder / part)
    manifest = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "state": "complete",
        "seed": config.get("seed"),
        "config": config,
        "config_hash": _config_hash(config),
        "versions": {"python": platform.python_version()}
        | {name: metadata.version(name) for name in ("stepin", "numpy", "pandas", "numba")},
        "parts": [{"file": part, "rows": sum(row_group_sizes(folder / part))}],
    }
    (folder / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")


def read_folder(folder: Path) -> tuple[Table, dict[str, Any]]:
    """Return the rows of a trial folder or a folder of Parquet files, and the trial's configuration."""
    files, config, diagnostics = folder_contents(folder)
    for diagnostic in diagnostics:
        warn(diagnostic.code, diagnostic.message)
    check_cells(folder, sum(sum(row_group_sizes(file)) for file in files), read_parquet(files[0], range(0)).shape[1])
    return from_frame(str(folder), pd.concat(map(read_parquet, files))), config


def folder_contents(folder: Path) -> tuple[list[Path], dict[str, Any], list[Diagnostic]]:
    """Return a folder's Parquet files, its trial's configuration and any warnings, without reading the rows.

    The configuration is empty if the folder has no manifest. Its key "lower_is_better", if present, lists the outcomes
    for which lower is better.
    """
    path = folder / "manifest.json"
    if not path.is_file():
        if files := sorted(folder.glob("[!._]*.parquet")):
            return files, {}, []
        inner = next((found.parent for found in sorted(folder.glob("*/manifest.json"))), None)
        fix = f"Did you mean {inner}?" if inner else "Name a trial folder, or a CSV, TSV, JSONL or Parquet file."
        raise LogError(f"{folder}: has no manifest.json, so it is not a trial folder. {fix}")
    restore = "Restore the folder from a copy, or read its Parquet files directly."
    text = read_text(path, LogError)
    version = FORMAT_VERSION
    intact = False
    with suppress(ValueError, KeyError, TypeError, OverflowError, RecursionError):
        manifest = json.loads(text)
        if manifest["format"] == FORMAT:
            version = int(manifest["format_version"])
            config, state = dict(manifest["config"]), manifest["state"]
            parts = {Path(part["file"]).name: int(part["rows"]) for part in manifest["parts"]}
            intact = bool(parts) and manifest["config_hash"] == _config_hash(config)
    if version > FORMAT_VERSION:
        raise LogError(f"{path}: {too_new(version, FORMAT_VERSION)}")
    if not intact:
        raise LogError(f"{path}: is damaged, edited, or not the manifest of a stepin trial. {restore}")
    for name, count in parts.items():
        if (found := sum(row_group_sizes(folder / name))) != count:
            raise LogError(f"{folder / name}: has {found:,} rows, but the manifest lists {count:,}. {restore}")
    incomplete = Diagnostic(Code.INCOMPLETE_TRIAL, f"{folder}: the trial is {shown(state)}, so rows may be missing.")
    return [folder / name for name in parts], config, [] if state == "complete" else [incomplete]
