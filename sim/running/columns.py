"""Turning the kernel's logged rows into the columns of a log, for one chunk or for a whole trial."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

import ope
from ope.arrays import Floats, Ints, compiled, offsets_of
from ope.files.cells import whole_numbers_as_text
from ope.files.names import normalised
from ope.workers import in_threads
from sim.definition.actors import Reviewer
from sim.errors import WorldError
from sim.grounding.grounded import Grounded
from sim.kernel import layout
from sim.kernel.layout import NONE, RISK_SCALE, VERDICTS, Rows
from sim.running.batch import Batch, Routing, stream_key

CALL = "call"
_TYPES = {"episode": np.int32, "task": np.int32, "step": np.int64, "assigned": np.int64, "eligible": np.bool_}
# Checking that a million ids are distinct would take a tenth of a trial's time, so skip it where pandas allows that.
_unchecked_categories = getattr(pd.CategoricalDtype, "_from_fastpath", pd.CategoricalDtype)


class Chunk:
    """Consecutive episodes of a trial, which the constructor plays and logs.

    Attributes:
        grounded: Their world.
        numbers: Their numbers in the trial, shape [episodes].
        lengths: The number of rows of each, shape [episodes].
        outcomes: Each outcome column, shape [episodes], with NaN where the outcome is missing.
        fields: The logged rows, transposed and sorted by episode, shape [fields, rows].
        probabilities: The probabilities into which each row's leaf is an index, shape [leaves, arms].
        text: Whether the log has the column `call`, with the text of each proposal.
    """

    def __init__(
        self,
        grounded: Grounded,
        router: Routing,
        seed: int,
        numbers: Ints,
        *,
        text: bool = False,
        branches: bool = False,
    ) -> None:
        self.grounded, self.numbers, self.text = grounded, numbers, text
        world = grounded.world
        if text and CALL in world.observed:
            raise WorldError(f"World {world.id} observes a feature named '{CALL}'. Rename it to log the calls as text.")
        drift_progress = np.minimum(numbers / world.drift_episodes, 1.0)
        batch = Batch(grounded, grounded.start(stream_key(seed, "trial"), numbers, drift_progress))
        if branches:
            batch.records["first_key"] = batch.records["key"]
        # This has room for the longest episodes. Pages that are never written take no memory.
        width = layout.VERDICTS_AT + len(world.treatments) + len(grounded.features.position)
        width += layout.MAX_BATCH if text else 0
        rows, self.probabilities = batch.finish(router, np.empty((len(numbers) * world.max_turns, width), np.int32))
        records, self.outcomes = batch.records, grounded.outcomes(batch.records)
        if world.missing or world.missing_on_failure or world.missing_per_review:
            kept = (1 - world.missing) * (1 - world.missing_on_failure * (1 - grounded.results(records)["success"]))
            lost = records["missing_draw"] > kept * (1 - world.missing_per_review) ** records["reviews"]
            for values in self.outcomes.values():
                values[lost] = np.nan
        self.lengths = records["step"].astype(np.int64)
        self.fields = _sort_and_transpose(rows, layout.EPISODE_AT, offsets_of(self.lengths))

    def propensity(self) -> Floats:
        """Return each row's probability of each arm, shape [rows, arms]."""
        # The leaf of an ineligible row is NONE, or -1. It selects the last entry, which is always control.
        always_control = np.eye(self.probabilities.shape[1])[:1]
        return np.vstack([self.probabilities, always_control]).take(self.fields[layout.LEAF_AT], axis=0)

    def _feature(self, name: str) -> np.ndarray:
        first = layout.VERDICTS_AT + len(self.grounded.world.treatments)
        return self.fields[first + self.grounded.features.position[name]]

    @cached_property
    def _proposals(self) -> tuple[Ints, tuple[str, ...]]:
        """Each row's index into this chunk's distinct proposals, and their texts."""
        calls = self.fields[-layout.MAX_BATCH :].T
        codes, texts = pd.factorize(self.grounded.proposal_texts(calls, (calls != NONE).sum(axis=1)))
        return codes, tuple(texts)

    @cached_property
    def codes(self) -> dict[str, np.ndarray]:
        """The text columns, as indices into their `labels`, shape [rows]. An empty cell is NONE."""
        features, treatments = self.grounded.features, self.grounded.world.treatments
        codes = {name: self._feature(name) for name in features.logged if name in features.labels}
        if self.text:
            codes[CALL] = self._proposals[0]
        verdict = NONE
        for arm, treatment in enumerate(treatments, start=1):
            said = self.fields[layout.VERDICTS_AT + arm - 1]
            verdict = verdict + (self.fields[layout.ARM_AT] == arm) * (said - NONE)  # `said`, where this arm was drawn
            if isinstance(treatment, Reviewer):  # feedback never approves, so it has no shadow verdict
                codes[f"shadow_verdict_{arm}" if len(treatments) > 1 else "shadow_verdict"] = said
        return codes | {"verdict": np.asarray(verdict)}

    def labels(self, name: str) -> tuple[str, ...]:
        """Return every label that a text column can have in this chunk."""
        return self._proposals[1] if self.text and name == CALL else self.grounded.features.labels.get(name, VERDICTS)

    def labels_used(self) -> dict[str, set[str]]:
        """Return the labels that occur in each text column."""
        return {
            name: {self.labels(name)[code] for code in np.flatnonzero(np.bincount(codes + 1)[1:])}
            for name, codes in self.codes.items()
        }

    def frame(self) -> pd.DataFrame:
        """Return the rows as a table to write to a file. Its types are the same in every chunk."""
        columns: dict[str, Any] = dict(self.columns(self.propensity()))
        columns |= {name: pd.Categorical.from_codes(c, pd.Index(self.labels(name))) for name, c in self.codes.items()}
        if self.text:  # its categories differ between chunks
            columns[CALL] = columns[CALL].astype("str")
        return pd.DataFrame(columns | {"eligible": columns["eligible"].astype(np.int8)}, copy=False)

    def columns(self, propensity: Floats) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the name and values of each column of the log, with text as its codes.

        They come one at a time, so that each is still in the processor's cache when the caller copies it.
        """
        fields, features, arm = self.fields, self.grounded.features, self.fields[layout.ARM_AT]
        yield "episode", np.repeat(self.numbers.astype(np.int32), self.lengths)
        yield "step", self._feature("step")
        yield "eligible", fields[layout.LEAF_AT] != NONE
        yield "assigned", arm
        if propensity.shape[1] == 2:
            yield "propensity", propensity[:, 1]
        else:
            yield from ((f"propensity_{k}", column) for k, column in enumerate(propensity.T))
        yield "task", np.repeat((self.numbers % len(self.grounded.tasks)).astype(np.int32), self.lengths)
        for name in features.logged[1:]:
            yield name, self._feature(name) / RISK_SCALE if name == "risk" else self._feature(name)
        yield from ((name, codes) for name, codes in self.codes.items() if name not in features.logged)
        yield "executed", arm * (1 - fields[layout.TIMED_OUT_AT])
        yield "post_error", fields[layout.FAILED_AT]
        yield "proximal", 1 - fields[layout.HARMED_AT]
        yield "cost_review", self.grounded.tables.treatments["cost"].take(arm)
        yield "cost_delay", fields[layout.CENTISECONDS_AT] / 100
        yield from ((name, np.repeat(values, self.lengths)) for name, values in self.outcomes.items())


def assemble_log(chunks: list[Chunk], config: dict[str, Any], threads: int | None) -> ope.Log:
    """Return the log that `ope.read_log` would make of the chunks' rows, without its checks on the input."""
    grounded = chunks[0].grounded
    starts = offsets_of(np.array([chunk.fields.shape[1] for chunk in chunks]))

    # In a log, the categories of a text column are the labels that occur in it, in sorted order.
    used = list(in_threads(Chunk.labels_used, chunks, threads))
    categories = {name: sorted(set().union(*(each[name] for each in used))) for name in used[0]}
    tasks = tuple(map(str, range(min(config["episodes"], len(grounded.tasks)))))
    categories["task"] = sorted(tasks)
    positions = {name: {text: k for k, text in enumerate(texts)} for name, texts in categories.items()}
    task_codes = _recoding(tasks, positions["task"])

    types = _TYPES | {name: _recoding((), each).dtype for name, each in positions.items()}
    columns: dict[str, Any] = {}
    propensity = np.empty((starts[-1], grounded.world.n_arms))

    def fill(k: int) -> None:
        rows = slice(starts[k], starts[k + 1])
        propensity[rows] = chunks[k].propensity()
        recoding = {name: _recoding(chunks[k].labels(name), positions[name]) for name in used[k]}
        recoding["task"] = task_codes
        for name, values in chunks[k].columns(propensity[rows]):
            # The first thread to reach a column allocates it. `setdefault` is atomic, so they all get the same array.
            column = columns.setdefault(name, np.empty(starts[-1], types.get(name, float)))
            column[rows] = recoding[name].take(values) if name in recoding else values

    list(in_threads(fill, range(len(chunks)), threads))
    categories["episode"] = whole_numbers_as_text(np.arange(config["episodes"]))
    for name, texts in categories.items():
        dtype = _unchecked_categories(pd.Index(pd.array(texts, dtype="str")), ordered=False)
        columns[name] = pd.Categorical.from_codes(columns[name], dtype=dtype, validate=False)
    features = [*grounded.features.logged[1:], *([CALL] if chunks[0].text else [])]
    return ope.Log(
        source=f"{grounded.world.id} trial",
        rows=pd.DataFrame(columns, copy=False),
        offsets=offsets_of(np.concatenate([chunk.lengths for chunk in chunks])),
        propensity=propensity,
        features=tuple(sorted(features, key=normalised)),
        config=config,
    )


def _recoding(labels: tuple[str, ...], positions: dict[str, int]) -> Any:
    """Return the pandas code for each of the kernel's codes, shape [labels + 1]. The last entry is for NONE."""
    return np.array([*(positions.get(text, -1) for text in labels), -1], np.min_scalar_type(-len(positions) - 2))


@compiled
def _sort_and_transpose(rows: Rows, episode_at: int, offsets: Ints) -> Rows:
    """Return the rows in order of episode, shape [fields, rows].

    This is a counting sort and then a transposition in blocks. numpy would make one pass over the rows for each field.
    """
    order, filled = np.empty(len(rows), dtype=np.uint32), offsets.copy()
    for row in range(len(rows)):
        order[filled[rows[row, episode_at]]] = row
        filled[rows[row, episode_at]] += 1
    fields = np.empty((rows.shape[1], len(rows)), dtype=rows.dtype)
    for start in range(0, len(rows), 128):
        block = order[start : start + 128]
        for field in range(rows.shape[1]):
            place = fields[field, start:]
            for k in range(len(block)):
                place[k] = rows[block[k], field]
    return fields
