"""The way in: `read_log`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from ope.diagnostics import Diagnostic
from ope.errors import LogError, choices, shown, warn
from ope.files.names import as_names, find_name, normalised
from ope.files.reading import from_frame, read_table
from ope.log.columns import has_role, with_our_names
from ope.log.live.rows import databases_at, read_databases
from ope.log.model import Log
from ope.log.outcomes import directed
from ope.log.screening import screened
from ope.log.sessions import with_one_coin_if_so
from ope.log.storage import read_folder
from ope.log.validation import validate


def read_log(
    source: str | PathLike[str] | Sequence[str | PathLike[str]] | pd.DataFrame,
    *,
    map: Mapping[str, str] | None = None,
    features: Iterable[str] | None = None,
    phase: str | Iterable[str] | None = None,
    changed_by_approval: Iterable[str] = (),
    lower_is_better: Iterable[str] = (),
) -> Log:
    """Read and validate a DataFrame, a trial folder, a live database, or a CSV, TSV, JSONL, Parquet or .xlsx file.

    Several databases are read as one log, from a list, a folder or a pattern such as "trials/*.db".

    `map` renames columns, from theirs to ours. `features` picks what models and learners use.
    `phase` keeps the named phases, or pools them with "all". `changed_by_approval` declares features
    (reviews so far) and outcomes (net of review cost) that even an approving review changes.
    Bad input raises `LogError`.
    """
    mapping = dict(map or {})
    config: dict[str, Any] = {}
    concerns: list[Diagnostic] = []
    live, declared = None, as_names(changed_by_approval)
    if isinstance(source, pd.DataFrame):
        table = from_frame("DataFrame", source)
    elif not isinstance(source, (str, PathLike)):
        live = read_databases([Path(each) for each in source], f"{len(source)} databases")
    elif paths := databases_at(Path(source)):
        live = read_databases(paths, str(source))
    elif Path(source).is_dir():
        table, config, concerns = read_folder(Path(source))
    else:
        mapped = {normalised(name) for name in mapping}
        table = read_table(Path(source), lambda name: has_role(name) or normalised(name) in mapped)
    if live is not None:
        table, config, concerns = from_frame(live.source, live.rows), live.config, live.concerns

    log = validate(with_our_names(table, mapping))
    del table
    pa.default_memory_pool().release_unused()  # Arrow would keep the file's cells, which are as large as the log
    log = screened(with_one_coin_if_so(_in_phases(log, phase)))
    if live is not None:
        log = replace(log, unsettled=live.unsettled, status=live.status)
        declared += sorted(live.changed_by_approval & {*log.features, *log.outcome_names})
    log = replace(
        with_declarations(log, features, declared, lower_is_better), concerns=(*concerns, *log.concerns), config=config
    )
    for concern in log.concerns:
        warn(concern.code, concern.message)
    return log


def with_declarations(
    log: Log, features: Iterable[str] | None, changed_by_approval: Iterable[str], lower_is_better: Iterable[str]
) -> Log:
    changed = {find_name(name, log.outcome_names) or log.readable(name) for name in changed_by_approval}
    return replace(
        log,
        features=log.chosen_features(features),
        changed_by_approval=tuple(sorted(changed)),
        lower_is_better=tuple(sorted(directed(log, lower_is_better))),
    )


def _in_phases(log: Log, phase: str | Iterable[str] | None) -> Log:
    wanted = as_names(phase)
    if not wanted or wanted == ["all"]:
        return replace(log, pools_phases=bool(wanted))
    if "phase" not in log.rows:
        raise LogError(f"{log.source}: has no phase column to pick from. Leave out --phase.")
    phases = log.by_episode("phase")
    for name in wanted:
        if name not in phases.cat.categories:
            raise LogError(f"{log.source}: has no phase {shown(name)}. {choices(name, phases.cat.categories)}")
    return replace(log.select(phases.isin(wanted).to_numpy()), pools_phases=True)
