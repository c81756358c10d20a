"""The kernel's rows as the columns of a log."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ope.arrays import Floats, Ints
from sim.definition.actors import Reviewer
from sim.grounding.grounded import Grounded
from sim.kernel.layout import NONE, RISK_SCALE, VERDICTS, Records
from sim.running.batch import Batch, Routing

Column = tuple[str, np.ndarray]


@dataclass(frozen=True)
class Chunk:
    """Some consecutive episodes of a trial."""

    grounded: Grounded
    numbers: Ints
    lengths: Ints
    outcomes: dict[str, Floats]  # per episode, NaN where they were lost
    rows: Records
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
        return cls(grounded, numbers, records["step"].astype(np.int64), grounded.outcomes(results), rows, chances)

    def head(self) -> "Chunk":
        """Its first episode."""
        outcomes = {name: values[:1] for name, values in self.outcomes.items()}
        return Chunk(
            self.grounded, self.numbers[:1], self.lengths[:1], outcomes, self.rows[: self.lengths[0]], self.chances
        )

    def propensity(self) -> Floats:
        """[row, arm]. An ineligible row is a sure arm 0."""
        table = np.vstack([self.chances, np.eye(self.chances.shape[1])[:1]])
        return table.take(np.where(self.rows["eligible"], self.rows["leaf"], len(self.chances)), axis=0)

    @cached_property
    def coded(self) -> dict[str, np.ndarray]:
        """The columns of text, as places in their `labels`, and NONE where they are empty."""
        rows, features = self.rows, self.grounded.features
        coded = {
            name: rows["features"][:, features.position[name]] for name in features.logged if name in features.labels
        }
        coded = {name: np.ascontiguousarray(codes) for name, codes in coded.items()}
        verdict, arm, eligible = np.full(len(rows), NONE, np.int8), rows["arm"].copy(), rows["eligible"].copy()
        for k, treatment in enumerate(treatments := self.grounded.world.treatments):
            said = np.where(eligible, rows["verdicts"][:, k], np.int8(NONE))
            verdict = np.where(arm == k + 1, said, verdict)
            if isinstance(treatment, Reviewer):  # feedback always says something, so it has no shadow
                coded["shadow_verdict" + f"_{k + 1}" * (len(treatments) > 1)] = said
        return coded | {"verdict": verdict}

    def labels(self, name: str) -> tuple[str, ...]:
        return self.grounded.features.labels.get(name, VERDICTS)

    def columns(self, propensity: Floats) -> Iterator[Column]:
        """Each in the narrowest type that holds it, one at a time so that it is still in the cache when copied."""
        rows, features, arm = self.rows, self.grounded.features, self.rows["arm"].copy()
        yield "episode", np.repeat(self.numbers, self.lengths)
        yield "step", rows["features"][:, features.position["step"]]
        yield "eligible", rows["eligible"]
        yield "assigned", arm
        if propensity.shape[1] == 2:
            yield "propensity", propensity[:, 1]
        else:
            yield from ((f"propensity_{k}", column) for k, column in enumerate(propensity.T))
        yield "task", np.repeat(self.numbers % len(self.grounded.tasks), self.lengths)
        for name in features.logged[1:]:
            codes = self.coded.get(name, rows["features"][:, features.position[name]])
            yield name, codes / RISK_SCALE if name == "risk" else codes
        yield from ((name, codes) for name, codes in self.coded.items() if name not in features.logged)
        yield "executed", arm * ~rows["timed_out"]
        yield "post_error", rows["failed"]
        yield "proximal", ~rows["harmed"]
        yield "cost_review", self.grounded.tables.treatments["cost"].take(arm)
        yield "cost_delay", rows["delay"].astype(float).round(2)
        yield from ((name, np.repeat(values, self.lengths)) for name, values in self.outcomes.items())
