"""One task to bit masks: every tool with every choice of arguments, over the facts that can change."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from ope.errors import shown
from sim.definition.checking import check_task
from sim.definition.literals import Atom, Binding, Conditions, bound, literal
from sim.definition.world import Effect, Task, Tool, World, many
from sim.errors import WorldError
from sim.kernel.layout import BITS

MAX_CALLS, MAX_CLEARED = 5000, 256


class Change(NamedTuple):
    when: Conditions
    sets: frozenset[Atom]
    clears: frozenset[Atom]


class GroundCall(NamedTuple):
    tool: Tool
    binding: Binding
    change: Change  # its `when` is what the call needs
    effects: tuple[Change, ...]

    @property
    def atom(self) -> Atom:
        return (self.tool.name, *[key for _, key in self.binding])


class GroundTask:
    """Facts that no call can change get no bit: conditions on them are settled here."""

    def __init__(self, world: World, task: Task) -> None:
        check_task(world, task)
        self.task, self.things, self.goals = task, task.all_things, task.all_goals
        self.initial = {literal(fact).atom for fact in many(task.facts)}
        self._keys: dict[str, list[str]] = {}
        # By value, so that a call's place in the list says nothing of whether it is the right one.
        for key in sorted(self.things, key=lambda key: self.things[key].value):
            self._keys.setdefault(self.things[key].type, []).append(key)
        self._fact_types = world.fact_types

        every = itertools.chain.from_iterable(map(self._calls_of, world.all_tools))
        self.calls = list(itertools.islice(every, MAX_CALLS + 1))
        if len(self.calls) > MAX_CALLS:
            raise WorldError(
                f"it has over {MAX_CALLS:,} possible calls. Give it fewer things, or tools fewer arguments."
            )
        self.index = {call.atom: k for k, call in enumerate(self.calls)}

        rank = {name: k for k, name in enumerate(self._fact_types)}
        changing = sorted(self._changing_facts(), key=lambda atom: (rank[atom[0]], atom))
        if len(changing) > BITS:
            commonest, count = Counter(atom[0] for atom in changing).most_common(1)[0]
            raise WorldError(
                f"{len(changing)} of its facts can change, over the limit of {BITS}; {count} of them are "
                f"{shown(commonest)}. Give it fewer things, or that fact fewer arguments."
            )
        self.bit = {atom: k for k, atom in enumerate(changing)}

    def _calls_of(self, tool: Tool) -> Iterable[GroundCall]:
        own = Effect(tuple(tool.errors), many(tool.sets), many(tool.clears))
        for keys in itertools.product(*(self._keys.get(kind, []) for kind in tool.args.values())):
            binding = tuple(zip(tool.args, keys, strict=True))
            change, *effects = [self._change(effect, binding) for effect in (own, *tool.effects)]
            yield GroundCall(tool, binding, change, tuple(effects))

    def _change(self, effect: Effect, binding: Binding) -> Change:
        sets = frozenset([atom for atom, _ in bound(many(effect.sets), binding)])
        clears = [atom for pattern, _ in bound(many(effect.clears), binding) for atom in self._expanded(pattern)]
        return Change(bound(many(effect.when), binding), sets, frozenset(clears) - sets)

    def _expanded(self, pattern: Atom) -> Iterable[Atom]:
        if "_" not in pattern[1:]:
            return [pattern]
        pairs = zip(pattern[1:], self._fact_types[pattern[0]], strict=True)
        options = [self._keys.get(kind, []) if key == "_" else [key] for key, kind in pairs]
        if math.prod(map(len, options)) > MAX_CLEARED:
            raise WorldError(f"one call clears over {MAX_CLEARED} facts named {shown(pattern[0])}. Use fewer _.")
        return itertools.product(pattern[:1], *options)

    def _changing_facts(self) -> set[Atom]:
        """Those flipped by some call that could run if every fact already found could take either value."""
        changing: set[Atom] = set()
        waiting = [
            (change, {atom for atom, holds in call.change.when + when if (atom in self.initial) != holds})
            for call in self.calls
            for change, when in ((call.change, ()), *[(effect, effect.when) for effect in call.effects])
        ]
        while ready := [change for change, lacking in waiting if lacking <= changing]:
            waiting = [(change, lacking) for change, lacking in waiting if not lacking <= changing]
            for change in ready:
                changing |= (change.sets - self.initial) | (change.clears & self.initial)
        return changing

    def named(self, names: Iterable[str]) -> int:
        """The bits of the facts with these names."""
        wanted = set(names)
        return self.mask(atom for atom in self.bit if atom[0] in wanted)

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
