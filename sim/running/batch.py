"""A batch of episodes of the simulated agent, and the policy that draws their arms."""

import hashlib
from dataclasses import dataclass

import numpy as np

from ope.arrays import Floats, Ints
from ope.errors import PolicyError
from ope.policy import Logged, Policy, checked_probabilities, remembers
from policies.planning.coin import Coin
from policies.routers.router import as_rule
from sim.definition.ranges import check_value
from sim.grounding.grounded import Grounded, check_arms
from sim.grounding.programs import program
from sim.kernel import layout, stepping
from sim.kernel.layout import NONE, Episodes, Program, Rows

_NO_LEAVES, _NO_ROWS = np.zeros(0, dtype=np.int64), np.zeros((0, 0), dtype=np.int32)
_UNLIMITED = 2**30
DEFAULT_PROPENSITY = 0.5


def stream_key(seed: int, stream: str) -> int:
    """One seed gives unrelated random numbers in streams of different names."""
    return int.from_bytes(hashlib.sha256(f"{stream}:{seed}".encode()).digest()[:8], "little")


@dataclass(frozen=True)
class InKernel:
    """A rule or a coin. The kernel follows it by itself, so whole episodes run without Python."""

    program: Program
    chances: Floats  # [leaf, arm]


@dataclass(frozen=True)
class Outside:
    """Any other policy. Episodes stop at each decision to ask it."""

    policy: Policy
    reads: tuple[str, ...]


Routing = InKernel | Outside


def routing(grounded: Grounded, policy: Policy, propensity: float | None = None) -> Routing:
    """`logged` is a coin with this `propensity`, or the world's own; it is split evenly among the treatments."""
    world, features = grounded.world, grounded.features
    if propensity is not None:
        check_value("propensity", propensity, (0.0, 1.0))
    if isinstance(policy, Logged):
        own = [DEFAULT_PROPENSITY, *world.coin.values()]
        treated = np.array(own if propensity is None else [propensity] * len(own), dtype=float)
        each = treated / len(world.treatments)
        return InKernel(grounded.coin, np.column_stack([1 - treated, *[each] * len(world.treatments)]))
    if isinstance(policy, Coin):
        if len(policy.chances[0]) != world.n_arms:
            raise PolicyError(
                f"The coin has {len(policy.chances[0])} arms, and {world.id} has {world.n_arms}. Give each a chance."
            )
        return InKernel(program(policy.choice.cases, features, features.logged), np.array(policy.chances, dtype=float))
    if (rule := as_rule(policy)) is not None:
        check_arms(rule, world)
        return InKernel(program(rule.cases, features, features.logged), np.eye(world.n_arms))
    if not isinstance(policy, Policy):
        raise PolicyError(f"A {type(policy).__name__} is not a policy. Make one from text with policies.rule(...).")
    wanted = {features.find(name, features.logged) for name in getattr(policy, "features", features.logged)}
    return Outside(policy, tuple(name for name in features.logged if name in wanted))


class Batch:
    def __init__(self, grounded: Grounded, episodes: Episodes) -> None:
        self.grounded, self.episodes, self.records = grounded, episodes, episodes.records
        self._past: list[tuple[Ints, np.ndarray]] = []  # episodes and their features, for a policy that remembers

    def copied(self, among: Ints) -> "Batch":
        """Twins: they will meet the same random numbers as their originals."""
        return Batch(self.grounded, Episodes(self.records.take(among), self.episodes.matching[among]))

    @property
    def running(self) -> Ints:
        return np.flatnonzero(~self.records["done"])

    def advance(self, among: Ints, turns: int = _UNLIMITED) -> None:
        """Play on, through any messages, to the next decision or the end."""
        self._play(among, InKernel(self.grounded.coin, np.zeros((0, 0))), decisions=0, turns=turns)

    def take(self, among: Ints, arms: Ints, turns: int = _UNLIMITED) -> None:
        """Give each episode's next decision its arm, and advance."""
        self._play(among, InKernel(self.grounded.coin, np.eye(self.grounded.world.n_arms)), 1, arms, turns=turns)

    def chances(self, router: Routing, among: Ints) -> Floats:
        """[episode, arm] at the decisions now open, whether or not they are eligible."""
        if isinstance(router, InKernel):
            return router.chances[stepping.route(router.program, self.records, among)]
        asked, codes = among, self.records["features"][among]
        if remembers(router.policy):
            episodes, codes = (np.concatenate(part) for part in zip(*self._past, (among, codes), strict=True))
            running = np.isin(episodes, among)
            asked, codes = episodes[running], codes[running]
        frame = self.grounded.features.frame(codes, router.reads)
        frame = frame.assign(episode=asked) if remembers(router.policy) else frame
        return np.array(
            checked_probabilities(router.policy, frame, self.grounded.world.n_arms)[-len(among) :], order="C"
        )

    def _ask(self, router: Outside, among: Ints, rows: Rows = _NO_ROWS) -> Floats:
        chances = self.chances(router, among)
        if remembers(router.policy):
            eligible = among[self.records["eligible"][among]]
            self._past.append((eligible, self.records["features"][eligible]))
        self.decide(among, chances, rows)
        return chances

    def decide(self, among: Ints, chances: Floats, rows: Rows = _NO_ROWS) -> None:
        """Draw an arm for each decision now open, and advance."""
        self._play(among, InKernel(self.grounded.coin, chances), 1, np.arange(len(among)), rows)

    def finish(self, router: Routing) -> None:
        if isinstance(router, InKernel):
            self._play(self._by_task(), router)
            return
        self.advance(self.running)
        while len(among := self.running):
            self._ask(router, among)

    def finish_logged(self, router: Routing) -> tuple[Rows, Floats]:
        """A row per decision, each episode's in order, and the table of chances that their leaves point into."""
        world = self.grounded.world
        width = layout.VERDICTS_AT + len(world.treatments) + len(self.grounded.features.position)
        if isinstance(router, InKernel):
            # Room for the longest episodes. Pages that are never written take no memory.
            rows = np.empty((len(self.records) * world.max_turns, width), dtype=np.int32)
            return rows[: self._play(self._by_task(), router, rows=rows)], router.chances
        parts, tables, leaves = [], [], 0
        self.advance(self.running)
        while len(among := self.running):
            parts.append(np.zeros((len(among), width), dtype=np.int32))
            chances = self._ask(router, among, parts[-1])
            parts[-1][parts[-1][:, layout.LEAF_AT] != NONE, layout.LEAF_AT] += leaves
            leaves += len(chances)
            tables.append(chances)
        return np.concatenate(parts), np.concatenate(tables)

    def _by_task(self) -> Ints:
        """The running episodes, in an order that keeps each task's tables in the cache."""
        among = self.running
        return among[np.argsort(self.records["task"][among].astype(np.uint16), kind="stable")]

    def _play(
        self,
        among: Ints,
        router: InKernel,
        decisions: int = _UNLIMITED,
        leaves: Ints = _NO_LEAVES,
        rows: Rows = _NO_ROWS,
        turns: int = _UNLIMITED,
    ) -> int:
        tables = self.grounded.tables
        return stepping.play(
            tables, self.episodes, among, router.program, leaves, router.chances, decisions, turns, rows
        )
