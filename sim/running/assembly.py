"""Joining a trial's chunks into one log in memory."""

from typing import Any

import numpy as np
import pandas as pd

import ope
from ope.arrays import offsets_of
from ope.files.cells import whole_numbers_as_text
from ope.files.names import normalised
from ope.workers import in_threads
from sim.running.columns import Chunk

_TYPES = {"episode": np.int32, "task": np.int32, "step": np.int64, "assigned": np.int64, "eligible": np.bool_}
# Checking that a million ids are distinct would take a tenth of a trial's time, so skip it where pandas allows that.
_unchecked_categories = getattr(pd.CategoricalDtype, "_from_fastpath", pd.CategoricalDtype)


def assemble_log(chunks: list[Chunk], config: dict[str, Any], threads: int | None) -> ope.Log:
    """Return the log that `ope.read_log` would make of the chunks' rows, without its checks on the input."""
    grounded, first = chunks[0].grounded, chunks[0].first_episode()
    starts = offsets_of(np.array([chunk.n_rows for chunk in chunks]))

    # In a log, the categories of a text column are the labels that occur in it, in sorted order.
    used = list(in_threads(Chunk.labels_used, chunks, threads))
    labels = {name: first.labels(name) for name in used[0]}
    categories = {name: sorted(set().union(*(each[name] for each in used))) for name in labels}
    labels["task"] = tuple(map(str, range(min(config["episodes"], len(grounded.tasks)))))
    categories["task"] = sorted(labels["task"])
    recoding = {name: _recoding(labels[name], categories[name]) for name in labels}

    types = _TYPES | {name: codes.dtype for name, codes in recoding.items()}
    columns = {name: np.empty(starts[-1], types.get(name, float)) for name, _ in first.columns(first.propensity())}
    propensity = np.empty((starts[-1], grounded.world.n_arms))

    def fill(k: int) -> None:
        rows = slice(starts[k], starts[k + 1])
        propensity[rows] = chunks[k].propensity()
        for name, values in chunks[k].columns(propensity[rows]):
            columns[name][rows] = recoding[name].take(values) if name in recoding else values

    list(in_threads(fill, range(len(chunks)), threads))
    categories["episode"] = whole_numbers_as_text(np.arange(config["episodes"]))
    for name, texts in categories.items():
        dtype = _unchecked_categories(pd.Index(pd.array(texts, dtype="str")), ordered=False)
        columns[name] = pd.Categorical.from_codes(columns[name], dtype=dtype, validate=False)
    return ope.Log(
        source=f"{grounded.world.id} trial",
        rows=pd.DataFrame(columns, copy=False),
        offsets=offsets_of(np.concatenate([chunk.lengths for chunk in chunks])),
        propensity=propensity,
        features=tuple(sorted(grounded.features.logged[1:], key=normalised)),
        config=config,
    )


def _recoding(labels: tuple[str, ...], categories: list[str]) -> Any:
    """Return the pandas code for each of the kernel's codes, shape [labels + 1]. The last entry is for NONE."""
    code = {text: k for k, text in enumerate(categories)}
    return np.array([*(code.get(text, -1) for text in labels), -1], np.min_scalar_type(-len(categories) - 2))
