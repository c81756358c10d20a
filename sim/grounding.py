"""One task to bit masks: every tool with every choice of arguments, over the facts that can change."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from sim.checking import check_task
from sim.kernel.layout import BITS
from sim.literals import Atom, Binding, Conditions, bound, literal
from sim.world import Task, Tool, World, WorldError

MAX_CALLS = 5000


class GroundCall(NamedTuple):
    tool: Tool
    binding: Binding
    needs: Conditions
    sets: frozenset[Atom]
    clears: frozenset[Atom]

    @property
    def atom(self) -> Atom:
        return (self.tool.name, *[key for _, key in self.binding])


class GroundTask:
    """Facts that no call can change get no bit: conditions on them are settled here."""

    def __init__(self, world: World, task: Task) -> None:
        check_task(world, task)
        self.task = task
        self.initial = {literal(fact).atom for fact in task.facts}
        self._keys: dict[str, list[str]] = {}
        # By value, so that a call's place in the list says nothing of whether it is the right one.
        for key in sorted(task.things, key=lambda key: task.things[key].value):
            self._keys.setdefault(task.things[key].type, []).append(key)
        self._fact_types = {fact.name: fact.args for fact in map(literal, world.facts)}

        every = itertools.chain.from_iterable(map(self._calls_of, world.tools))
        self.calls = list(itertools.islice(every, MAX_CALLS + 1))
        if len(self.calls) > MAX_CALLS:
            raise WorldError(
                f"it has over {MAX_CALLS:,} possible calls. Give it fewer things, or tools fewer arguments."
            )
        self.index = {call.atom: k for k, call in enumerate(self.calls)}

        rank = {name: k for k, name in enumerate(self._fact_types)}
        changing = sorted(self._changing_facts(), key=lambda atom: (rank[atom[0]], atom))
        if len(changing) > BITS:
            raise WorldError(
                f"{len(changing)} of its facts can change, over the limit of {BITS}. Give it fewer things."
            )
        self.bit = {atom: k for k, atom in enumerate(changing)}

    def _calls_of(self, tool: Tool) -> Iterable[GroundCall]:
        for keys in itertools.product(*(self._keys.get(kind, []) for kind in tool.args.values())):
            binding = tuple(zip(tool.args, keys, strict=True))
            sets = frozenset([atom for atom, _ in bound(tuple(tool.sets), binding)])
            clears = [atom for pattern, _ in bound(tuple(tool.clears), binding) for atom in self._expanded(pattern)]
            yield GroundCall(tool, binding, bound(tuple(tool.needs), binding), sets, frozenset(clears) - sets)

    def _expanded(self, pattern: Atom) -> Iterable[Atom]:
        if "_" not in pattern:
            return [pattern]
        pairs = zip(pattern[1:], self._fact_types[pattern[0]], strict=True)
        options = [self._keys.get(kind, []) if key == "_" else [key] for key, kind in pairs]
        return itertools.product(pattern[:1], *options)

    def _changing_facts(self) -> set[Atom]:
        """Those flipped by some call that could run if every fact already found could take either value."""
        changing: set[Atom] = set()
        waiting = [
            (call, {atom for atom, holds in call.needs if (atom in self.initial) != holds}) for call in self.calls
        ]
        while ready := [call for call, lacking in waiting if lacking <= changing]:
            waiting = [(call, lacking) for call, lacking in waiting if not lacking <= changing]
            for call in ready:
                changing |= (call.sets - self.initial) | (call.clears & self.initial)
        return changing

    def mask(self, atoms: Iterable[Atom]) -> int:
        return sum([1 << self.bit[atom] for atom in atoms if atom in self.bit])

    def condition(self, conditions: Conditions) -> tuple[int, int, bool]:
        """The bits that must be on, those that must be off, and whether the unchanging facts allow it."""
        masks, possible = [0, 0], True
        for atom, holds in conditions:
            if atom in self.bit:
                masks[holds] |= 1 << self.bit[atom]
            else:
                possible &= (atom in self.initial) == holds
        return masks[1], masks[0], possible

    def true_facts(self, state: int) -> set[Atom]:
        return self.initial - self.bit.keys() | {atom for atom, bit in self.bit.items() if state >> bit & 1}
