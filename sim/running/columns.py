"""The kernel's rows as the columns of a log."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats, Ints, compiled, offsets_of
from sim.definition.actors import Reviewer
from sim.grounding.grounded import Grounded
from sim.kernel import layout
from sim.kernel.layout import NONE, RISK_SCALE, VERDICTS, Rows
from sim.running.batch import Batch, Routing

Column = tuple[str, np.ndarray]


@dataclass(frozen=True)
class Chunk:
    """Some consecutive episodes of a trial."""

    grounded: Grounded
    numbers: Ints
    lengths: Ints
    outcomes: dict[str, Floats]  # per episode, NaN where they were lost
    fields: Rows  # [field, row]
    chances: Floats

    @classmethod
    def played(cls, grounded: Grounded, stream: int, numbers: Ints, router: Routing) -> "Chunk":
        world = grounded.world
        batch = Batch(grounded, grounded.start(stream, numbers, np.minimum(numbers / world.drift_episodes, 1.0)))
        rows, chances = batch.finish_logged(router)
        records, results = batch.records, grounded.results(batch.records)
        if world.missing or world.missing_on_failure or world.missing_per_review:
            kept = (1 - world.missing) * (1 - world.missing_on_failure * (1 - results["success"]))
            lost = records["luck"] > kept * (1 - world.missing_per_review) ** records["reviews"]
            results = {name: np.where(lost, np.nan, values) for name, values in results.items()}
        lengths = records["step"].astype(np.int64)
        fields = _by_episode(rows, layout.EPISODE_AT, offsets_of(lengths))
        return cls(grounded, numbers, lengths, grounded.outcomes(results), fields, chances)

    @property
    def n_rows(self) -> int:
        return self.fields.shape[1]

    def head(self) -> "Chunk":
        """Its first episode."""
        outcomes = {name: values[:1] for name, values in self.outcomes.items()}
        fields = self.fields[:, : self.lengths[0]]
        return replace(self, numbers=self.numbers[:1], lengths=self.lengths[:1], outcomes=outcomes, fields=fields)

    def propensity(self) -> Floats:
        """[row, arm]. An ineligible row's leaf is NONE, which picks the sure arm 0 that is put last."""
        return np.vstack([self.chances, np.eye(self.chances.shape[1])[:1]]).take(self.fields[layout.LEAF_AT], axis=0)

    def _feature(self, name: str) -> np.ndarray:
        return self.fields[
            layout.VERDICTS_AT + len(self.grounded.world.treatments) + self.grounded.features.position[name]
        ]

    @cached_property
    def coded(self) -> dict[str, np.ndarray]:
        """The columns of text, as places in their `labels`, and NONE where they are empty."""
        features, treatments = self.grounded.features, self.grounded.world.treatments
        coded, verdict = {name: self._feature(name) for name in features.logged if name in features.labels}, NONE
        for arm, treatment in enumerate(treatments, start=1):
            said = self.fields[layout.VERDICTS_AT + arm - 1]
            verdict = verdict + (self.fields[layout.ARM_AT] == arm) * (said - NONE)
            if isinstance(treatment, Reviewer):  # feedback always says something, so it has no shadow
                coded["shadow_verdict" + f"_{arm}" * (len(treatments) > 1)] = said
        return coded | {"verdict": np.asarray(verdict)}

    def labels(self, name: str) -> tuple[str, ...]:
        return self.grounded.features.labels.get(name, VERDICTS)

    @property
    def labels_used(self) -> dict[str, Bools]:
        return {
            name: np.bincount(c + 1, minlength=len(self.labels(name)) + 1)[1:] > 0 for name, c in self.coded.items()
        }

    def frame(self) -> pd.DataFrame:
        """For a file. Its types are the same in every chunk."""
        columns: dict[str, Any] = dict(self.columns(self.propensity()))
        columns |= {name: pd.Categorical.from_codes(c, pd.Index(self.labels(name))) for name, c in self.coded.items()}
        return pd.DataFrame(columns | {"eligible": columns["eligible"].astype(np.int8)}, copy=False)

    def columns(self, propensity: Floats) -> Iterator[Column]:
        """One at a time, so that each is still in the cache when it is copied."""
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
        yield from ((name, codes) for name, codes in self.coded.items() if name not in features.logged)
        yield "executed", arm * (1 - fields[layout.TIMED_OUT_AT])
        yield "post_error", fields[layout.FAILED_AT]
        yield "proximal", 1 - fields[layout.HARMED_AT]
        yield "cost_review", self.grounded.tables.treatments["cost"].take(arm)
        yield "cost_delay", fields[layout.CENTISECONDS_AT] / 100
        yield from ((name, np.repeat(values, self.lengths)) for name, values in self.outcomes.items())


@compiled
def _by_episode(rows: Rows, episode_at: int, offsets: Ints) -> Rows:
    """[field, row], in order of episode. One pass does it, where numpy would make one for each field."""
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
