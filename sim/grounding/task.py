"""Grounding one task: listing every tool with every choice of arguments, and giving each changeable fact a bit."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from ope.errors import shown
from sim.definition.checking import Signatures
from sim.definition.limits import BITS
from sim.definition.literals import Atom, Binder, Binding, Conditions, Texts, as_tuple
from sim.definition.world import Effect, Task, Tool
from sim.errors import WorldError

MAX_CALLS, MAX_CLEARED = 5000, 256


class Change(NamedTuple):
    """An `Effect`, with things in place of its parameters and wildcards."""

    when: Conditions
    sets: frozenset[Atom]
    clears: frozenset[Atom]


class GroundCall(NamedTuple):
    """A tool with one choice of arguments. `change` holds the tool's own `needs`, `sets` and `clears`."""

    tool: Tool
    binding: Binding
    change: Change
    effects: tuple[Change, ...]


class GroundTask:
    """A checked task, with all its possible calls.

    Attributes:
        task, things, goals: The definition, with its `all_things` and `all_goals`.
        initial: The facts that are true at the start.
        calls: Every possible call.
        index: The position in `calls` of each call's atom.
        bit: The bit of each fact that some call can change. Other facts are constant, and get no bit.
    """

    def __init__(self, task: Task, tools: Iterable[Tool], fact_types: Signatures, binder: Binder) -> None:
        self.task, self.things, self.goals = task, task.all_things, task.all_goals
        self.initial = {atom for atom, _ in binder.bind(task.facts)}
        self._fact_types = fact_types
        self._keys_by_type: dict[str, list[str]] = {}
        # Sorting by value means that a call's position gives no hint of whether it is the right one.
        for key in sorted(self.things, key=lambda key: self.things[key].value):
            self._keys_by_type.setdefault(self.things[key].type, []).append(key)

        calls = (call for tool in tools for call in self._calls_of(tool, binder))
        self.calls = list(itertools.islice(calls, MAX_CALLS + 1))
        if len(self.calls) > MAX_CALLS:
            raise WorldError(f"it has over {MAX_CALLS:,} possible calls. Use fewer things, or fewer arguments.")
        self.index = {(call.tool.name, *dict(call.binding).values()): k for k, call in enumerate(self.calls)}

        rank = {name: k for k, name in enumerate(fact_types)}  # the planner works on the lowest unmet bit first
        changeable = sorted(self._changeable_facts(), key=lambda atom: (rank[atom[0]], atom))
        if len(changeable) > BITS:
            commonest, count = Counter(atom[0] for atom in changeable).most_common(1)[0]
            raise WorldError(
                f"{len(changeable)} of its facts can change, over the limit of {BITS}; {count} of them are "
                f"{shown(commonest)}. Give it fewer things, or give that fact fewer arguments."
            )
        self.bit = {atom: k for k, atom in enumerate(changeable)}

    def _calls_of(self, tool: Tool, binder: Binder) -> Iterable[GroundCall]:
        own = Effect(tuple(tool.errors), tool.sets, tool.clears)
        for keys in itertools.product(*(self._keys_by_type.get(kind, []) for kind in tool.args.values())):
            binding = tuple(zip(tool.args, keys, strict=True))
            change, *effects = [self._change(effect, binding, binder) for effect in (own, *tool.effects)]
            yield GroundCall(tool, binding, change, tuple(effects))

    def _change(self, effect: Effect, binding: Binding, binder: Binder) -> Change:
        sets = frozenset([atom for atom, _ in binder.bind(effect.sets, binding)])
        clears = [atom for pattern, _ in binder.bind(effect.clears, binding) for atom in self._expand(pattern)]
        return Change(binder.bind(effect.when, binding), sets, frozenset(clears) - sets)

    def _expand(self, pattern: Atom) -> Iterable[Atom]:
        """Return the facts that match a pattern, in which `_` stands for every thing of the argument's type."""
        if "_" not in pattern[1:]:
            return [pattern]
        pairs = zip(pattern[1:], self._fact_types[pattern[0]], strict=True)
        options = [self._keys_by_type.get(kind, []) if key == "_" else [key] for key, kind in pairs]
        if math.prod(map(len, options)) > MAX_CLEARED:
            raise WorldError(f"one call clears over {MAX_CLEARED} facts named {shown(pattern[0])}. Use fewer _.")
        return itertools.product(pattern[:1], *options)

    def _changeable_facts(self) -> set[Atom]:
        """Return the facts that some call might change.

        This is a relaxed reachability analysis. A change counts as possible once every condition that it lacks at the
        start is about a fact that is already known to be changeable.
        """
        changeable: set[Atom] = set()
        waiting = [
            (change, {atom for atom, holds in call.change.when + when if (atom in self.initial) != holds})
            for call in self.calls
            for change, when in ((call.change, ()), *[(effect, effect.when) for effect in call.effects])
        ]
        while ready := [change for change, lacking in waiting if lacking <= changeable]:
            waiting = [(change, lacking) for change, lacking in waiting if not lacking <= changeable]
            for change in ready:
                changeable |= (change.sets - self.initial) | (change.clears & self.initial)
        return changeable

    def mask(self, atoms: Iterable[Atom]) -> int:
        """Return the bits of these facts, leaving out the constant ones."""
        return sum([1 << self.bit[atom] for atom in atoms if atom in self.bit])

    def mask_of_names(self, names: Texts) -> int:
        """Return the bits of all the facts that have one of these names."""
        wanted = as_tuple(names)
        return self.mask(atom for atom in self.bit if atom[0] in wanted)

    def condition(self, conditions: Conditions) -> tuple[int, int, bool]:
        """Return the bits that must be on, the bits that must be off, and whether the constant facts allow it."""
        masks, possible = [0, 0], True
        for atom, holds in conditions:
            if atom in self.bit:
                masks[holds] |= 1 << self.bit[atom]
            else:
                possible &= (atom in self.initial) == holds
        return masks[1], masks[0], possible

    def true_facts(self, state: int) -> set[Atom]:
        """Return every fact that is true in a state, including the constant ones."""
        return self.initial - self.bit.keys() | {atom for atom, bit in self.bit.items() if state >> bit & 1}

    def unmet_need(self, call: GroundCall, state: int) -> str:
        """Return the first literal in the tool's `needs` that does not hold for this call, or "" if all hold."""
        facts, needs = self.true_facts(state), zip(call.change.when, call.tool.errors, strict=True)
        return next((text for (atom, holds), text in needs if (atom in facts) != holds), "")

    def call_text(self, call: GroundCall) -> str:
        """Return a call as a transcript shows it: cancel(order='W1234')."""
        arguments = ", ".join(f"{name}={self.things[key].value!r}" for name, key in call.binding)
        return f"{call.tool.name}({arguments})"
