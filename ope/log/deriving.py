"""Features that the user derives from what was known before each draw, after the trial or during it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ope.errors import InputError, LogError, shown
from ope.files.names import find_name, normalised
from ope.files.reading import from_frame
from ope.log.calls import Features, Request
from ope.log.columns import has_role
from ope.log.model import Log
from ope.log.parsing import Parser

Derive = Callable[[Request], Features]


def derived_features(derive: Derive, request: Request) -> dict[str, Any]:
    """Return the function's features for one decision. Raises `InputError` if they could not be features."""
    features = derive(request)
    if not isinstance(features, Mapping):
        raise InputError(f'derive returned {shown(features)}. Return a dict of features, as in {{"is_long": 1}}.')
    for name, value in features.items():
        if not isinstance(name, str) or has_role(name):
            raise InputError(f"derive returned {shown(name)}, which is not a name that a feature may have. Rename it.")
        if not (value is None or isinstance(value, (str, int, float, np.number, np.bool_))):
            raise InputError(f"derive returned {shown(value)} for {shown(name)}. A feature is a number or text.")
        # The trial may have run with this same function.
        if (taken := find_name(name, request.features)) and not _is_same(request.features[taken], value):
            raise InputError(f"derive returned {shown(name)}, which is already a feature with other values. Rename it.")
    return {name: value for name, value in features.items() if not find_name(name, request.features)}


def _is_same(stored: Any, value: Any) -> bool:
    return bool(stored == value or (pd.isna(stored) and pd.isna(value)))


def derived_at(derive: Derive, request: Request, source: object, episode: object) -> dict[str, Any]:
    """Return `derived_features` for a logged decision. Any failure raises a `LogError` that names the decision."""
    try:
        return derived_features(derive, request)
    except Exception as cause:
        problem = cause if isinstance(cause, InputError) else f"derive raised {shown(repr(cause), 200)}. Correct it."
        raise LogError(f"{source}, episode {shown(episode)}, step {request.features['step']}: {problem}") from cause


def with_derived(log: Log, derive: Derive) -> Log:
    """Add features to a log that is a table. It stores no calls, so each request has only its features and its task."""
    tasks = log.rows["task"] if "task" in log.rows else [None] * len(log.rows)
    known = zip(log.covariates.to_dict("records"), tasks, log.rows["episode"], strict=True)
    found = [derived_at(derive, Request((), row, task=task), log.source, episode) for row, task, episode in known]
    if not any(found):
        return log
    parser = Parser(from_frame(log.source, pd.DataFrame(found).assign(episode=log.rows["episode"])))
    columns = {name: parser.numbers_or_text(name) for name in parser.cells.columns.drop("episode")}
    features = tuple(sorted((*log.features, *columns), key=normalised))
    return replace(
        log, rows=log.rows.assign(**columns), features=features, warnings=(*log.warnings, *parser.diagnostics)
    )
