"""A trial's chunks, joined into one log in memory."""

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
# Proving that a million ids differ would take a tenth of a trial's time, so skip it for as long as pandas lets us.
_distinct_categories = getattr(pd.CategoricalDtype, "_from_fastpath", pd.CategoricalDtype)


def as_log(parts: list[Chunk], config: dict[str, Any], threads: int | None) -> ope.Log:
    """What `read_log` would make of the rows, without checking what is right by construction."""
    grounded, starts = parts[0].grounded, offsets_of(np.array([part.n_rows for part in parts]))
    used = list(in_threads(lambda part: part.labels_used, parts, threads))
    seen = {name: np.any([each[name] for each in used], axis=0) for name in used[0]}
    n_tasks = min(config["episodes"], len(grounded.tasks))
    labels = {name: parts[0].labels(name) for name in seen} | {"task": tuple(map(str, range(n_tasks)))}
    categories = {name: sorted(np.array(texts)[seen.get(name, slice(None))].tolist()) for name, texts in labels.items()}
    recoded = {name: _places(texts, categories[name]) for name, texts in labels.items()}
    sample = parts[0].head()
    types = _TYPES | {name: codes.dtype for name, codes in recoded.items()}
    columns = {name: np.empty(starts[-1], types.get(name, float)) for name, _ in sample.columns(sample.propensity())}
    propensity = np.empty((starts[-1], grounded.world.n_arms))

    def fill(k: int) -> None:
        place = slice(starts[k], starts[k + 1])
        propensity[place] = parts[k].propensity()
        for name, values in parts[k].columns(propensity[place]):
            columns[name][place] = recoded[name].take(values) if name in recoded else values

    list(in_threads(fill, range(len(parts)), threads))
    categories["episode"] = whole_numbers_as_text(np.arange(config["episodes"]))
    for name, texts in categories.items():
        dtype = _distinct_categories(pd.Index(pd.array(texts, dtype="str")), ordered=False)
        columns[name] = pd.Categorical.from_codes(columns[name], dtype=dtype, validate=False)
    return ope.Log(
        source=f"{grounded.world.id} trial",
        rows=pd.DataFrame(columns, copy=False),
        offsets=offsets_of(np.concatenate([part.lengths for part in parts])),
        propensity=propensity,
        features=tuple(sorted(grounded.features.logged[1:], key=normalised)),
        config=config,
    )


def _places(texts: tuple[str, ...], categories: list[str]) -> Any:
    """From the kernel's codes to those of pandas. The last entry is for NONE."""
    place = {text: k for k, text in enumerate(categories)}
    return np.array([*(place.get(text, -1) for text in texts), -1], np.min_scalar_type(-len(categories) - 2))
