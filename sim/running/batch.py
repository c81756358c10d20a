"""Playing episodes of the simulated agent in batches, while a policy chooses their arms."""

import hashlib
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
import pandas as pd

from ope.arms import Arms
from ope.arrays import Floats, Ints
from ope.errors import PolicyError
from ope.policy import Logged, Policy, checked_probabilities, remembers
from ope.workers import Workers
from policies.planning.logging_policy import LoggingPolicy
from policies.routers.router import as_rule
from policies.rules.rule import RandomRule
from sim.errors import PROBABILITY, check_value
from sim.grounding.features import find_feature
from sim.grounding.grounded import Grounded
from sim.grounding.programs import check_arms, compile_cases
from sim.kernel import stepping
from sim.kernel.layout import Episodes, Program, Rows

T = TypeVar("T")

_MAX_TURNS, _MAX_MATCHING_CELLS = 2**18, 2**19  # in one chunk
_NO_LEAVES, _NO_ROWS = np.zeros(0, dtype=np.int64), np.zeros((0, 0), dtype=np.int32)
_UNLIMITED = 2**30
DEFAULT_PROPENSITY = 0.5


def stream_key(seed: int, stream: str) -> int:
    """Return the key of a named stream of random numbers. Streams with different names are independent."""
    return int.from_bytes(hashlib.sha256(f"{stream}:{seed}".encode()).digest()[:8], "little")


class KernelRouting(NamedTuple):
    """A rule, tree or logging policy that the kernel follows by itself, so that whole episodes run without Python."""

    program: Program
    probabilities: Floats  # [leaves, arms]


class PythonRouting(NamedTuple):
    """Any other policy. The episodes pause at each decision, and the policy is called with the features it `reads`."""

    policy: Policy
    reads: tuple[str, ...]


Routing = KernelRouting | PythonRouting


def routing(grounded: Grounded, policy: Policy, propensity: float | None = None) -> Routing:
    """Check that a policy fits the world, and return it in the form that a `Batch` runs.

    The policy `logged` treats with probability `propensity`, or follows the world's logging policy if that is None.
    Either way, the probability is split evenly among the treatments.
    """
    world, features = grounded.world, grounded.features
    if propensity is not None:
        check_value("propensity", propensity, PROBABILITY)
    if isinstance(policy, Logged):
        own = [DEFAULT_PROPENSITY, *world.coin.values()]
        treated = np.array(own if propensity is None else [propensity] * len(own), dtype=float)
        per_treatment = [treated / len(world.treatments)] * len(world.treatments)
        return KernelRouting(grounded.logging_program, np.column_stack([1 - treated, *per_treatment]))
    if isinstance(policy, LoggingPolicy):
        probabilities = np.array(policy.chances, dtype=float)
        if probabilities.shape[1] != world.n_arms:
            raise PolicyError(
                f"The logging policy has {probabilities.shape[1]} arms, and {world.id} has {world.n_arms}. "
                "Give each arm a probability."
            )
        return KernelRouting(compile_cases(policy.choice.cases, features, features.logged), probabilities)
    if isinstance(policy, RandomRule):
        probabilities = checked_probabilities(policy, pd.DataFrame(index=[0]), world.n_arms)
        return KernelRouting(compile_cases((), features, features.logged), probabilities)
    if (rule := as_rule(policy)) is not None:
        check_arms(rule := rule.numbered(Arms.numbered(world.n_arms)), world.n_arms)
        return KernelRouting(compile_cases(rule.cases, features, features.logged), np.eye(world.n_arms))
    if not isinstance(policy, Policy):
        raise PolicyError(f"A {type(policy).__name__} is not a policy. Make one from text with policies.rule(...).")
    wanted = {find_feature(name, features.logged) for name in getattr(policy, "features", features.logged)}
    return PythonRouting(policy, tuple(name for name in features.logged if name in wanted))


class Batch:
    """Episodes that are played together. An argument named `slots` lists positions in the batch."""

    def __init__(self, grounded: Grounded, episodes: Episodes) -> None:
        self.grounded, self.episodes, self.records = grounded, episodes, episodes.records
        self._history: list[tuple[Ints, np.ndarray]] = []  # slots and features of past decisions, for a stateful policy

    def copy(self, slots: Ints) -> "Batch":
        """Return a batch of copies of these episodes. A copy draws the same random numbers as its original."""
        return Batch(self.grounded, Episodes(self.records.take(slots), self.episodes.matching[slots]))

    @property
    def running(self) -> Ints:
        """The slots of the episodes that have not ended."""
        return np.flatnonzero(~self.records["done"])

    def advance(self, slots: Ints, turns: int = _UNLIMITED) -> None:
        """Play through any messages, until each episode reaches a decision or ends, for at most `turns` turns."""
        self._play(slots, np.zeros((0, 0)), decisions=0, turns=turns)

    def assign(self, slots: Ints, arms: Ints, turns: int = _UNLIMITED) -> None:
        """Give each episode's next decision its arm in `arms`, shape [slots], and then advance."""
        self._play(slots, np.eye(self.grounded.world.n_arms), leaves=arms, turns=turns)

    def draw(self, slots: Ints, probabilities: Floats) -> None:
        """Draw each open decision's arm from `probabilities`, shape [slots, arms], and then advance."""
        self._play(slots, probabilities, leaves=np.arange(len(slots)))

    def probabilities(self, router: Routing, slots: Ints) -> Floats:
        """Return the router's probabilities at the open decisions, eligible or not, shape [slots, arms]."""
        if isinstance(router, KernelRouting):
            return router.probabilities[stepping.route(router.program, self.records, slots)]
        # A stateful policy is also shown the earlier decisions of these episodes. Other policies have no history.
        episodes, codes = slots, self.records["features"][slots]
        if self._history:
            episodes, codes = map(np.concatenate, zip(*self._history, (slots, codes), strict=True))
            running = np.isin(episodes, slots)
            episodes, codes = episodes[running], codes[running]
        frame = self.grounded.features.frame(codes, router.reads)
        if remembers(router.policy):
            frame = frame.assign(episode=episodes)
        probabilities = checked_probabilities(router.policy, frame, self.grounded.world.n_arms)
        return np.array(probabilities[-len(slots) :], order="C")

    def finish(self, router: Routing, rows: Rows = _NO_ROWS) -> tuple[Rows, Floats]:
        """Play every episode to its end. If `rows` is given, each decision is logged there.

        Returns:
            The rows that were filled, shape [decisions, fields], in which each episode's rows are in order but need not
            be adjacent. Also the probabilities, shape [leaves, arms], into which each row's leaf is an index.
        """
        slots, world = self.running, self.grounded.world
        if isinstance(router, KernelRouting):
            # Playing the episodes in order of task keeps each task's tables in the processor's cache.
            slots = slots[np.argsort(self.records["task"][slots].astype(np.uint16), kind="stable")]
            made = self._play(slots, router.probabilities, router.program, decisions=_UNLIMITED, rows=rows)
            return rows[:made], router.probabilities
        # Under a policy that runs in Python, each decision has a leaf of its own.
        probabilities, made = np.empty((len(slots) * world.max_turns, world.n_arms)), 0
        self.advance(slots)
        while len(slots := self.running):
            end = made + len(slots)
            probabilities[made:end] = self.probabilities(router, slots)
            if remembers(router.policy):
                eligible = slots[self.records["eligible"][slots]]
                self._history.append((eligible, self.records["features"][eligible]))
            made += self._play(slots, probabilities, leaves=np.arange(made, end), rows=rows[made:])
        return rows[:made], probabilities[:made].copy()  # a view would keep the whole buffer alive

    def _play(
        self,
        slots: Ints,
        probabilities: Floats,
        program: Program | None = None,
        leaves: Ints = _NO_LEAVES,
        decisions: int = 1,
        turns: int = _UNLIMITED,
        rows: Rows = _NO_ROWS,
    ) -> int:
        """Call `stepping.play`, and return the number of decisions made.

        The kernel needs a program even when `leaves` is given. The logging policy's is then passed, and is ignored.
        """
        tables, program = self.grounded.tables, program or self.grounded.logging_program
        return stepping.play(tables, self.episodes, slots, program, leaves, probabilities, decisions, turns, rows)


def map_chunks(
    play: Callable[[Ints], T], episodes: int, grounded: Grounded, router: Routing, workers: Workers
) -> Iterator[T]:
    """Split a run into chunks, lazily call `play` with the episode numbers of each, and return the results in order.

    No result depends on the size of the chunks, or on the workers that share them.
    """
    if workers == Workers() and isinstance(router, PythonRouting):
        workers = Workers(1)  # a user's policy may not be thread-safe, so it gets more threads only on request
    size = max(1, min(_MAX_TURNS // grounded.world.max_turns, _MAX_MATCHING_CELLS // grounded.matching_width))
    return workers.map(play, (np.arange(start, min(start + size, episodes)) for start in range(0, episodes, size)))
