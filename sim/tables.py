"""A world's tasks, grounded and packed into the kernel's tables."""

from collections import defaultdict
from dataclasses import asdict, dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ope.arrays import Floats, Ints
from sim.checking import check_world, parents_first
from sim.grounding import GroundTask
from sim.kernel import layout, stepping
from sim.kernel.layout import BITS, NO_CALL, Records, Tables
from sim.literals import bound, literal
from sim.world import World, WorldError


@dataclass(frozen=True)
class Grounded:
    tasks: list[GroundTask]
    tables: Tables

    def start(self, stream: int, numbers: Ints, tasks: Ints) -> Records:
        episodes = np.zeros(len(numbers), layout.EPISODE)
        stepping.start(self.tables, episodes, np.uint64(stream), numbers, tasks)
        return episodes

    def success(self, episodes: Records) -> Floats:
        tasks = self.tables.tasks[episodes["task"]]
        return ((episodes["state"] ^ tasks["wanted"]) & tasks["records"] == 0).astype(float)

    def milestone_score(self, episodes: Records) -> Floats:
        """The share of milestones reached, and 0 after any minefield."""
        tasks = self.tables.tasks[episodes["task"]]
        count = tasks["milestones_end"] - tasks["milestones"]
        share = np.where(count > 0, np.bitwise_count(episodes["reached"]) / np.maximum(count, 1), 1.0)
        return share * (episodes["minefield_hits"] == 0)


_GROUNDED: WeakKeyDictionary[World, Grounded] = WeakKeyDictionary()


def ground(world: World) -> Grounded:
    if world not in _GROUNDED:
        try:
            _GROUNDED[world] = _ground(world)
        except WorldError as cause:
            raise WorldError(f"World {world.id}: {cause}") from None
    return _GROUNDED[world]


def _ground(world: World) -> Grounded:
    check_world(world)
    packer, tasks = _Packer(world), []
    for number in range(world.n_tasks):
        try:
            tasks.append(GroundTask(world, world.make_task(np.random.default_rng([world.task_seed, number]))))
            packer.add(tasks[-1])
        except WorldError as cause:
            raise WorldError(f"task {number}: {cause}") from None
    grounded = Grounded(tasks, packer.tables())

    # The wanted database is whatever a flawless agent leaves, so goals are stated once, as calls.
    numbers = np.arange(world.n_tasks)
    flawless = grounded.start(0, numbers, numbers)
    stuck = stepping.solve(grounded.tables, flawless)
    grounded.tables.tasks["wanted"] = flawless["state"]
    for number, task in enumerate(tasks):
        if stuck[number] >= 0:
            goal = task.task.goals[stuck[number] - grounded.tables.tasks["goals"][number]]
            raise WorldError(
                f"task {number}: even a flawless agent cannot make the call {goal.call}. Check what it needs."
            )
        for k, milestone in enumerate(parents_first((*world.milestones, *task.task.milestones))):
            if not int(flawless["reached"][number]) >> k & 1:
                raise WorldError(
                    f"task {number}: a flawless agent never reaches milestone {milestone.name}. Check its facts."
                )
    return grounded


class _Packer:
    def __init__(self, world: World) -> None:
        self.world = world
        self.tool_number = {tool.name: k for k, tool in enumerate(world.tools)}
        self.rows: dict[str, list[Any]] = defaultdict(list)

    def add(self, ground: GroundTask) -> None:
        rows, first = self.rows, len(self.rows["calls"])

        def index(call: str | None) -> int:
            return NO_CALL if call is None else first + ground.index[literal(call).atom]

        task: dict[str, Any] = {
            "initial": ground.mask(ground.initial),
            "records": ground.mask(atom for atom in ground.bit if atom[0] in self.world.records),
            "difficulty": ground.task.difficulty,
            "finish": index(self.world.finish),
            "give_up": index(self.world.give_up),
        }
        task |= self._extend("goals", [{"call": index(g.call), "lure": index(g.lure)} for g in ground.task.goals])
        task |= self._extend("milestones", self._milestones(ground))
        calls = self._calls(ground, first)
        task |= self._extend("calls", calls)
        rows["tasks"].append(task)
        rows["achievers"].append(self._achievers(ground, calls, first, task["records"]))

    def _extend(self, table: str, rows: list[Any]) -> dict[str, int]:
        self.rows[table] += rows
        return {table: len(self.rows[table]) - len(rows), f"{table}_end": len(self.rows[table])}

    def _milestones(self, ground: GroundTask) -> list[dict[str, int]]:
        ordered = parents_first((*self.world.milestones, *ground.task.milestones))
        if len(ordered) > BITS:
            raise WorldError(f"it has {len(ordered)} milestones, over the limit of {BITS}. Merge some.")
        bit = {milestone.name: 1 << k for k, milestone in enumerate(ordered)}
        rows = []
        for milestone in ordered:
            on, off, possible = ground.condition(bound(tuple(milestone.when)))
            if not possible:
                raise WorldError(f"no call can reach milestone {milestone.name}. Check its facts.")
            rows.append({"on": on, "off": off, "after": sum(bit[name] for name in set(milestone.after))})
        return rows

    def _calls(self, ground: GroundTask, first: int) -> list[dict[str, Any]]:
        alike: dict[tuple[Any, ...], list[int]] = defaultdict(list)
        patterns = [[(*atom[:k], None, *atom[k + 1 :]) for k in range(1, len(atom))] for atom in ground.index]
        for number, its_patterns in enumerate(patterns):
            for pattern in its_patterns:
                alike[pattern].append(first + number)
        needs = [ground.condition(call.needs) for call in ground.calls]
        rows = []
        for number, call in enumerate(ground.calls):
            tool = call.tool
            needs_on, needs_off, possible = needs[number]
            informed_on, informed_off, _ = ground.condition(bound(tuple(tool.informed_by), call.binding))
            mines = []
            for k, minefield in enumerate(self.world.minefields):
                if tool.name in minefield.tools:
                    on, off, live = ground.condition(bound(tuple(minefield.when), call.binding))
                    mines += [{"on": on, "off": off, "minefield": k}] * live
            rivals = [other for pattern in patterns[number] for other in alike[pattern] if other != first + number]
            near_misses = [other for other in rivals if needs[other - first][2]]
            rivals = near_misses + [other for other in rivals if not needs[other - first][2]]
            rows.append(
                {
                    "needs_on": needs_on,
                    "needs_off": needs_off,
                    "informed_on": informed_on,
                    "informed_off": informed_off,
                    "sets": ground.mask(call.sets),
                    "clears": ground.mask(call.clears),
                    "confusion": tool.confusion,
                    "tool": self.tool_number[tool.name],
                    "kind": layout.KINDS.index(tool.kind),
                    "possible": possible,
                    "eligible": tool.eligible and tool.kind != "message",
                    "ends": tool.ends,
                    "near_misses_end": len(self.rows["rivals"]) + len(near_misses),
                    **self._extend("rivals", rivals),
                    **self._extend("mines", mines),
                }
            )
        return rows

    def _achievers(self, ground: GroundTask, calls: list[dict[str, Any]], first: int, records: int) -> Any:
        """A planner never touches the database, or ends the episode, just to meet a prerequisite."""
        achievers = np.full((BITS, 2), NO_CALL, dtype=np.int32)
        for number, row in reversed(list(enumerate(calls))):
            if row["possible"] and not row["ends"] and not (row["sets"] | row["clears"]) & records:
                for value, atoms in enumerate((ground.calls[number].clears, ground.calls[number].sets)):
                    for atom in atoms & ground.bit.keys():
                        achievers[ground.bit[atom], value] = first + number
        return achievers

    def tables(self) -> Tables:
        def packed(rows: list[dict[str, Any]], dtype: np.dtype[np.void]) -> Records:
            table = np.zeros(len(rows), dtype)
            for name in rows[0] if rows else ():
                table[name] = np.array([row[name] for row in rows], dtype[name])
            return table

        world, rows = self.world, self.rows
        settings = asdict(world.agent) | asdict(world.reviewer)
        settings |= {"monitor_skill": world.monitor_skill, "max_turns": world.max_turns}
        return Tables(
            calls=packed(rows["calls"], layout.CALL),
            tasks=packed(rows["tasks"], layout.TASK),
            goals=packed(rows["goals"], layout.GOAL),
            mines=packed(rows["mines"], layout.MINE),
            milestones=packed(rows["milestones"], layout.MILESTONE),
            rivals=np.array(rows["rivals"], dtype=np.int32),
            achievers=np.array(rows["achievers"], dtype=np.int32),
            settings=packed([settings], layout.SETTINGS),
        )
