"""Ground tasks, packed into the kernel's tables."""

import itertools
import math
from collections import defaultdict
from dataclasses import asdict
from typing import Any

import numpy as np

from ope.errors import shown
from sim.definition.actors import Feedback, Reviewer
from sim.definition.checking import parents_first
from sim.definition.literals import bound, literal
from sim.definition.world import Barrier, Constraint, Milestone, World, many
from sim.errors import WorldError
from sim.grounding.lattice import Lattice, lattice
from sim.grounding.task import GroundCall, GroundTask
from sim.kernel import layout
from sim.kernel.layout import BITS, MAX_OBSERVED, NONE, VERDICTS, Program, Records, Tables

MAX_MATCHES = 256
LONGEST_DELAY = 1e7  # seconds; a row keeps hundredths in 32 bits
_GUARD_KINDS = {Barrier: layout.BARRIER, Constraint: layout.CONFLICT}

Row = dict[str, Any]


def milestone_order(world: World, ground: GroundTask) -> tuple[list[Milestone], Lattice]:
    ordered = parents_first((*world.milestones, *ground.task.milestones))
    if len(ordered) > BITS:
        raise WorldError(f"it has {len(ordered)} milestones, over the limit of {BITS}. Merge some.")
    bit = {milestone.name: 1 << k for k, milestone in enumerate(ordered)}
    return ordered, lattice(tuple(sum(bit[name] for name in set(many(each.after))) for each in ordered))


class Packer:
    def __init__(self, world: World) -> None:
        self.world, self.matching_width = world, 1
        self._rows: dict[str, list[Any]] = defaultdict(list)
        self._tool_number = {tool.name: k for k, tool in enumerate(world.all_tools)}
        self._guards = {
            name: [(k, guard) for k, guard in enumerate(world.guards) if name in many(guard.tools)]
            for name in self._tool_number
        }

    def pack(self, ground: GroundTask) -> Row:
        """Store a task's parts, and return its own row, less its difficulty."""
        world, first = self.world, len(self._rows["calls"])

        def index(call: str | None) -> int:
            return NONE if call is None else first + ground.index[literal(call).atom]

        observed = [many(names) for names in world.observed.values()] + [()] * (MAX_OBSERVED - len(world.observed))
        fixed = ground.initial - ground.bit.keys()
        task: Row = {
            "initial": ground.mask(ground.initial),
            "records": ground.named(many(world.records)),
            "hidden": ground.named(many(world.hidden)),
            "observed": [ground.named(names) if names else 0 for names in observed],
            "observed_always": [sum(atom[0] in names for atom in fixed) if names else 0 for names in observed],
            "finish": index(world.finish),
            "give_up": index(world.give_up),
            "plan": len(self._rows["achievers"]),
        }
        task |= self._extend("goals", [{k: index(call) for k, call in vars(goal).items()} for goal in ground.goals])
        task |= self._milestones(ground)
        calls = self._calls(ground, first)
        self._rows["achievers"].append(self._achievers(calls, first, task["records"]))
        return task | self._extend("calls", calls)

    def _extend(self, table: str, rows: list[Any]) -> dict[str, int]:
        self._rows[table] += rows
        return {table: len(self._rows[table]) - len(rows), f"{table}_end": len(self._rows[table])}

    def _milestones(self, ground: GroundTask) -> Row:
        ordered, sets = milestone_order(self.world, ground)
        matches = [_matches(ground, milestone) for milestone in ordered]
        self.matching_width = max(self.matching_width, sets.width)
        bits = 0
        for match in itertools.chain.from_iterable(matches):
            bits |= match["on"] | match["off"]
        rows = [
            self._extend("matches", each)
            | self._extend("links", sets.links[k])
            | {"part": sets.parts[k], "total": sets.total(k)}
            for k, each in enumerate(matches)
        ]
        return {"milestone_bits": bits, **self._extend("milestones", rows)}

    def _calls(self, ground: GroundTask, first: int) -> list[Row]:
        alike: dict[tuple[Any, ...], list[int]] = defaultdict(list)
        patterns = [[(*atom[:k], None, *atom[k + 1 :]) for k in range(1, len(atom))] for atom in ground.index]
        for number, its_patterns in enumerate(patterns):
            for pattern in its_patterns:
                alike[pattern].append(first + number)
        rows = [self._call(ground, call) for call in ground.calls]
        for number, row in enumerate(rows):
            rivals = [other for pattern in patterns[number] for other in alike[pattern] if other != first + number]
            near_misses = [other for other in rivals if rows[other - first]["possible"]]
            row["near_misses_end"] = len(self._rows["rivals"]) + len(near_misses)
            row |= self._extend("rivals", near_misses + [k for k in rivals if not rows[k - first]["possible"]])
        return rows

    def _call(self, ground: GroundTask, call: GroundCall) -> Row:
        tool, guards = call.tool, []
        effects: list[Row] = []
        needs_on, needs_off, possible = ground.condition(call.change.when)
        informed_on, informed_off, _ = ground.condition(bound(many(tool.informed_by), call.binding))
        for number, guard in self._guards[tool.name]:
            on, off, live = ground.condition(bound(many(guard.when), call.binding))
            kind = _GUARD_KINDS.get(type(guard), layout.MINEFIELD)
            guards += [{"on": on, "off": off, "guard": number, "kind": kind}] * live
        sets, clears = ground.mask(call.change.sets), ground.mask(call.change.clears)
        for effect, change in zip(tool.effects, call.effects, strict=True):
            on, off, live = ground.condition(change.when)
            its_sets, its_clears = ground.mask(change.sets), ground.mask(change.clears)
            if live and not (effects or on or off or effect.chance < 1):  # certain, so a planner can count on it
                sets, clears = (sets & ~its_clears) | its_sets, (clears | its_clears) & ~its_sets
            elif live and effect.chance > 0:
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
        """A planner never touches the records, ends the episode or does the plainly forbidden for a prerequisite."""
        achievers = np.full((BITS, 2), NONE, dtype=np.int32)
        for number, row in reversed(list(enumerate(calls))):
            if not row["possible"] or row["ends"]:
                continue
            changes = [row, *self._rows["effects"][row["effects"] : row["effects_end"]]]
            guards = self._rows["guards"][row["guards"] : row["guards_end"]]
            if all(g["on"] | g["off"] for g in guards) and not any(
                (c["sets"] | c["clears"]) & records for c in changes
            ):
                for value, bits in enumerate((row["clears"], row["sets"])):
                    achievers[[k for k in range(bits.bit_length()) if bits >> k & 1], value] = first + number
        return achievers

    def tables(self, tasks: list[Row], eligibility: Program) -> Tables:
        world, rows = self.world, self._rows
        settings = asdict(world.agent) | {"n_observed": len(world.observed)}
        settings |= {
            name: getattr(world, name) for name in ("monitor_skill", "max_turns", "retry_limit", "risk_levels")
        }
        return Tables(
            calls=_packed(rows["calls"], layout.CALL),
            tasks=_packed(tasks, layout.TASK),
            goals=_packed(rows["goals"], layout.GOAL),
            guards=_packed(rows["guards"], layout.GUARD),
            effects=_packed(rows["effects"], layout.EFFECT),
            milestones=_packed(rows["milestones"], layout.MILESTONE),
            matches=_packed(rows["matches"], layout.MATCH),
            links=np.array(rows["links"], layout.LINK),
            rivals=np.array(rows["rivals"], dtype=np.int32),
            achievers=np.array(rows["achievers"], dtype=np.int32),
            treatments=_packed([_treatment(None), *map(_treatment, world.treatments)], layout.TREATMENT),
            settings=_packed([settings], layout.SETTINGS),
            eligibility=eligibility,
        )


def _matches(ground: GroundTask, milestone: Milestone) -> list[Row]:
    """Each way to meet all its constraints, with the similarity that it earns."""
    constraints, matches = milestone.constraints, []
    if math.prod(map(len, constraints)) > MAX_MATCHES:
        raise WorldError(f"milestone {shown(milestone.name)} can be met in over {MAX_MATCHES} ways. Split it.")
    for way in itertools.product(*(constraint.items() for constraint in constraints)):
        on, off, possible = ground.condition(bound(tuple(text for text, _ in way)))
        similarity = math.prod(credit for _, credit in way) ** (1 / max(len(way), 1))
        matches += [{"on": on, "off": off, "similarity": similarity}] * possible
    if not any(match["similarity"] == 1 for match in matches):
        raise WorldError(f"no call can reach milestone {shown(milestone.name)} in full. Check its facts.")
    return matches


def _treatment(treatment: Reviewer | Feedback | None) -> Row:
    """None is control."""
    row: Row = dict.fromkeys(layout.TREATMENT.names or (), 0)
    row |= dict.fromkeys(("wrong_argument", "forbidden", "stop", "candour"), 1.0)
    if treatment is not None:
        row |= {name: value for name, value in vars(treatment).items() if name in row}
    if isinstance(treatment, Feedback):
        row |= {"verdicts": 1 << layout.FEEDBACK, "deadline": LONGEST_DELAY}
    if isinstance(treatment, Reviewer):
        allowed = sum(1 << VERDICTS.index(verdict) for verdict in set(many(treatment.verdicts)))
        row |= {"verdicts": allowed, "fallback": VERDICTS.index(treatment.fallback)}
    return row


def _packed(rows: list[Row], dtype: np.dtype[np.void]) -> Records:
    table = np.zeros(len(rows), dtype)
    for name in rows[0] if rows else ():
        table[name] = np.array([row[name] for row in rows], dtype[name].base)
    return table
