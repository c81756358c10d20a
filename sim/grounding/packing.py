"""Packing ground tasks into the kernel's tables. `sim.kernel.layout` explains the fields."""

import itertools
import math
from collections import defaultdict
from dataclasses import asdict
from typing import Any

import numpy as np

from ope.errors import shown
from sim.definition.actors import Feedback, Reviewer
from sim.definition.checking import check_task, sort_milestones
from sim.definition.limits import BITS, MAX_OBSERVED
from sim.definition.literals import Binder, as_tuple, parse_literal
from sim.definition.world import Barrier, Constraint, Milestone, Task, World
from sim.errors import WorldError
from sim.grounding.lattice import Lattice, build_lattice
from sim.grounding.task import GroundCall, GroundTask
from sim.kernel import layout
from sim.kernel.layout import NONE, VERDICTS, Program, Records, Tables

MAX_MATCHES = 256
_LONGEST_DELAY = 1e7  # seconds; a logged row holds hundredths of a second in 32 bits
_GUARD_KINDS = {Barrier: layout.BARRIER, Constraint: layout.CONFLICT}

Row = dict[str, Any]  # one record of a table, by field name


class Packer:
    """Collects the rows of one world's tables. Call `add_task` for each of its `n_tasks` tasks, and then `tables`.

    Attributes:
        tasks: The ground tasks so far.
        matching_width: The number of columns that `Episodes.matching` needs.
        largest_observed: The largest value that any observed feature can take.
    """

    def __init__(self, world: World) -> None:
        self.world, self.matching_width, self.largest_observed = world, 1, 0
        self.tasks: list[GroundTask] = []
        self._packed: dict[int, tuple[GroundTask, Row]] = {}  # by the id of the task, so that a repeat is stored once
        self._fact_types, self._binder = world.fact_types, Binder()
        self._lattices: dict[tuple[int, ...], Lattice] = {}  # most tasks share the shape of their milestone graph
        self._rows: dict[str, list[Any]] = defaultdict(list)
        self._tool_number = {tool.name: k for k, tool in enumerate(world.all_tools)}
        self._guards = {
            name: [(k, guard) for k, guard in enumerate(world.guards) if name in as_tuple(guard.tools)]
            for name in self._tool_number
        }

    def add_task(self, task: Task, scale: float) -> None:
        """Add the world's next task, with its difficulty multiplied by `scale`."""
        if id(task) not in self._packed:
            self._packed[id(task)] = self._pack(task)
        ground, row = self._packed[id(task)]
        self.tasks.append(ground)
        self._rows["tasks"].append(row | {"difficulty": task.difficulty * scale})

    def _pack(self, task: Task) -> tuple[GroundTask, Row]:
        """Check and ground a task, and store its calls, goals and milestones.

        Returns:
            The ground task, and its row of `Tables.tasks` without the difficulty.
        """
        world, first = self.world, len(self._rows["calls"])
        check_task(world, task, self._fact_types)
        ground = GroundTask(task, world.all_tools, self._fact_types, self._binder)

        def index(call: str | None) -> int:
            return NONE if call is None else first + ground.index[parse_literal(call).atom]

        masks, constants = [0] * MAX_OBSERVED, [0] * MAX_OBSERVED
        for k, names in enumerate(map(as_tuple, world.observed.values())):
            masks[k] = ground.mask_of_names(names)
            constants[k] = sum(atom[0] in names for atom in ground.initial - ground.bit.keys())
            self.largest_observed = max(self.largest_observed, masks[k].bit_count() + constants[k])
        row: Row = {
            "initial": ground.mask(ground.initial),
            "records": ground.mask_of_names(world.records),
            "hidden": ground.mask_of_names(world.hidden),
            "observed": masks,
            "observed_constant": constants,
            "finish": index(world.finish),
            "give_up": index(world.give_up),
            "plan": len(self._rows["achievers"]),
        }
        row |= self._extend("goals", [{k: index(call) for k, call in vars(goal).items()} for goal in ground.goals])
        row |= self._add_milestones(ground)
        calls = [self._call_row(ground, call) for call in ground.calls]
        self._add_variants(ground, calls, first)
        self._rows["achievers"].append(self._achievers(calls, first, row["records"]))
        return ground, row | self._extend("calls", calls)

    def _extend(self, table: str, rows: list[Any]) -> dict[str, int]:
        """Append rows to a table, and return their range as the fields `table` and `table_end`."""
        first = len(self._rows[table])
        self._rows[table] += rows
        return {table: first, f"{table}_end": first + len(rows)}

    def _add_milestones(self, ground: GroundTask) -> Row:
        """Store a task's milestones, and return the fields of the task's row that refer to them."""
        ordered, parents = sort_milestones(self.world, ground.task)
        if parents not in self._lattices:
            self._lattices[parents] = build_lattice(parents)
        lattice, rows, bits = self._lattices[parents], [], 0
        self.matching_width = max(self.matching_width, len(ordered) + len(lattice.columns))
        for k, milestone in enumerate(ordered):
            matches = self._matches(ground, milestone)
            for match in matches:
                bits |= match["on"] | match["off"]
            row = {"component": lattice.components[k], "total": lattice.total_column(k)}
            rows.append(row | self._extend("matches", matches) | self._extend("links", lattice.links[k]))
        return {"milestone_bits": bits, **self._extend("milestones", rows)}

    def _matches(self, ground: GroundTask, milestone: Milestone) -> list[Row]:
        """Return each possible way to meet all the milestone's constraints, with the similarity that it earns."""
        constraints, matches = milestone.constraints, []
        if math.prod(map(len, constraints)) > MAX_MATCHES:
            raise WorldError(f"milestone {shown(milestone.name)} can be met in over {MAX_MATCHES} ways. Split it.")
        for way in itertools.product(*(constraint.items() for constraint in constraints)):
            on, off, possible = ground.condition(self._binder.bind([text for text, _ in way]))
            if possible:
                similarity = math.prod(credit for _, credit in way) ** (1 / max(len(way), 1))
                matches.append({"on": on, "off": off, "similarity": similarity})
        if not any(match["similarity"] == 1 for match in matches):
            raise WorldError(f"no call can reach milestone {shown(milestone.name)} in full. Check its facts.")
        return matches

    def _add_variants(self, ground: GroundTask, calls: list[Row], first: int) -> None:
        """Store the variants of each call, and add their ranges to its row. `first` is the index of `calls[0]`."""
        # Two calls differ in one argument if they share a pattern, which is a call with one argument blanked out.
        patterns = [[(*atom[:k], None, *atom[k + 1 :]) for k in range(1, len(atom))] for atom in ground.index]
        sharing: dict[tuple[Any, ...], list[int]] = defaultdict(list)
        for number, its_patterns in enumerate(patterns):
            for pattern in its_patterns:
                sharing[pattern].append(number)
        for number, row in enumerate(calls):
            near_misses: list[int] = []
            impossible: list[int] = []
            for pattern in patterns[number]:
                for k in sharing[pattern]:
                    if k != number:
                        (near_misses if calls[k]["possible"] else impossible).append(first + k)
            row |= self._extend("variants", near_misses + impossible)
            row["near_misses_end"] = row["variants"] + len(near_misses)

    def _call_row(self, ground: GroundTask, call: GroundCall) -> Row:
        """Store a call's guards and effects, and return its row without its variants."""
        tool, bind, guards = call.tool, self._binder.bind, []
        effects: list[Row] = []
        needs_on, needs_off, possible = ground.condition(call.change.when)
        informed_on, informed_off, _ = ground.condition(bind(tool.informed_by, call.binding))
        for number, guard in self._guards[tool.name]:
            on, off, can_apply = ground.condition(bind(guard.when, call.binding))
            if can_apply:
                kind = _GUARD_KINDS.get(type(guard), layout.MINEFIELD)
                guards.append({"on": on, "off": off, "guard": number, "kind": kind})
        sets, clears = ground.mask(call.change.sets), ground.mask(call.change.clears)
        for effect, change in zip(tool.effects, call.effects, strict=True):
            on, off, can_apply = ground.condition(change.when)
            its_sets, its_clears = ground.mask(change.sets), ground.mask(change.clears)
            if can_apply and not (effects or on or off or effect.chance < 1):
                # A leading effect that always applies becomes part of the call, so that the planner can rely on it.
                sets, clears = (sets & ~its_clears) | its_sets, (clears | its_clears) & ~its_sets
            elif can_apply and effect.chance > 0:
                effects.append({"on": on, "off": off, "sets": its_sets, "clears": its_clears, "chance": effect.chance})
        return {
            "needs_on": needs_on,
            "needs_off": needs_off,
            "informed_on": informed_on,
            "informed_off": informed_off,
            "sets": sets,
            "clears": clears,
            "confusion": tool.confusion,
            "flaky": tool.flaky,
            "tool": self._tool_number[tool.name],
            "kind": layout.KINDS.index(tool.kind),
            "possible": possible,
            "ends": tool.ends,
            **self._extend("guards", guards),
            **self._extend("effects", effects),
        }

    def _achievers(self, calls: list[Row], first: int, records: int) -> Any:
        """Return the first call that the planner may use to give each bit each value, or NONE, shape [BITS, 2].

        To meet a prerequisite, the planner never changes the records, ends the episode, or makes a call to which a
        guard always applies.
        """
        achievers = np.full((BITS, 2), NONE, dtype=np.int32)
        for number, row in reversed(list(enumerate(calls, start=first))):
            if not row["possible"] or row["ends"]:
                continue
            changes = [row, *self._rows["effects"][row["effects"] : row["effects_end"]]]
            guards = self._rows["guards"][row["guards"] : row["guards_end"]]
            changes_records = any((change["sets"] | change["clears"]) & records for change in changes)
            if not changes_records and all(guard["on"] | guard["off"] for guard in guards):
                for value, bits in enumerate((row["clears"], row["sets"])):
                    achievers[[k for k in range(bits.bit_length()) if bits >> k & 1], value] = number
        return achievers

    def tables(self, eligibility: Program) -> Tables:
        """Return the finished tables."""
        world, rows = self.world, self._rows
        settings = asdict(world.agent) | {"n_observed": len(world.observed)}
        for name in ("monitor_skill", "max_turns", "retry_limit", "risk_levels"):
            settings[name] = getattr(world, name)
        return Tables(
            calls=_to_records(rows["calls"], layout.CALL),
            tasks=_to_records(rows["tasks"], layout.TASK),
            goals=_to_records(rows["goals"], layout.GOAL),
            guards=_to_records(rows["guards"], layout.GUARD),
            effects=_to_records(rows["effects"], layout.EFFECT),
            milestones=_to_records(rows["milestones"], layout.MILESTONE),
            matches=_to_records(rows["matches"], layout.MATCH),
            links=np.array(rows["links"], layout.LINK),
            variants=np.array(rows["variants"], dtype=np.int32),
            achievers=np.array(rows["achievers"], dtype=np.int32),
            treatments=_to_records([_arm_row(arm) for arm in (None, *world.treatments)], layout.TREATMENT),
            settings=_to_records([settings], layout.SETTINGS),
            eligibility=eligibility,
        )


def _arm_row(treatment: Reviewer | Feedback | None) -> Row:
    """Return a treatment's row of `Tables.treatments`. None is control. Fields that it lacks get neutral values."""
    row: Row = dict.fromkeys(layout.TREATMENT.names or (), 0)
    row |= dict.fromkeys(("wrong_argument", "forbidden", "stop", "candour"), 1.0)
    row = {name: getattr(treatment, name, neutral) for name, neutral in row.items()}
    if isinstance(treatment, Feedback):
        row |= {"verdicts": 1 << layout.FEEDBACK, "deadline": _LONGEST_DELAY}
    if isinstance(treatment, Reviewer):
        allowed = sum(1 << VERDICTS.index(verdict) for verdict in set(as_tuple(treatment.verdicts)))
        row |= {"verdicts": allowed, "fallback": VERDICTS.index(treatment.fallback)}
    return row


def _to_records(rows: list[Row], dtype: np.dtype[np.void]) -> Records:
    table = np.zeros(len(rows), dtype)
    for name in rows[0] if rows else ():
        table[name] = np.array([row[name] for row in rows], dtype[name].base)
    return table
