"""The flawless run, which plays each task once with no mistake or accident.

It proves that the task can be done, and its final state defines the correct records.
"""

from collections.abc import Sequence

import numpy as np

from ope.errors import shown
from sim.definition.checking import sort_milestones
from sim.definition.world import World
from sim.errors import WorldError
from sim.grounding.lattice import build_lattice
from sim.grounding.task import GroundTask
from sim.kernel import stepping
from sim.kernel.layout import NONE, Episodes, Record, Tables


def task_name(world: World, number: int) -> str:
    """Return the name by which an error refers to a task."""
    if callable(world.tasks):
        return f"task {number}"
    return f"task {shown(world.tasks[number % len(world.tasks)].instruction, 40)}"


def play_flawlessly(world: World, tasks: Sequence[GroundTask], tables: Tables, episodes: Episodes) -> None:
    """Play all the goals of each task, and raise a `WorldError` if a goal or a milestone cannot be reached.

    Episode i must be at the start of task i. The episodes are updated in place.
    """
    records, slots = episodes.records, np.arange(len(tasks))
    while len(slots):
        goals, conceded = tables.goals[records["goal"][slots]], records["conceded"][slots]
        target = np.where(conceded, goals["otherwise"], goals["call"]).astype(np.int64)
        calls = stepping.plan(tables, episodes, slots, target)
        was_done = records["done"][slots]
        stepping.act(tables, episodes, slots, calls, False)
        must_fail = (calls == target) & ~conceded & (goals["otherwise"] != NONE)
        wrong = was_done | (records["failed"][slots] != must_fail) | (records["minefield"][slots] != NONE)
        if wrong.any():
            number = slots[wrong][0]
            cause = _explain_failure(world, tasks[number], tables, records[number], was_done[wrong][0])
            raise WorldError(f"{task_name(world, number)}: {cause}")
        met = (calls == target) & ~must_fail
        records["goal"][slots] += met
        records["conceded"][slots] = (conceded | must_fail) & ~met
        gave_up = met & conceded & tables.calls["ends"][calls]  # which rightly leaves any later goals undone
        slots = slots[(records["goal"][slots] < tables.tasks["goals_end"][slots]) & ~gave_up]

    for number in np.flatnonzero(records["score"] < 1).tolist():
        milestones, parents = sort_milestones(world, tasks[number].task)
        columns = build_lattice(parents).columns
        for k, milestone in enumerate(milestones):
            lineage = min(done for done in columns if done >> k & 1)  # the milestone and its ancestors
            if episodes.matching[number, columns[lineage]] < lineage.bit_count():
                raise WorldError(
                    f"{task_name(world, number)}: a flawless agent never reaches milestone {shown(milestone.name)}. "
                    "Check its facts and its `after`, or add a goal that leads to it."
                )


def _explain_failure(world: World, task: GroundTask, tables: Tables, episode: Record, was_done: bool) -> str:
    """Return why the last call of a flawless run went wrong, and how to fix the task."""
    row = tables.tasks[episode["task"]]
    goal, call = task.goals[episode["goal"] - row["goals"]], task.calls[episode["ran"][0] - row["calls"]]
    target = goal.otherwise if episode["conceded"] else goal.call
    opening = f"even a flawless agent cannot make the call {shown(target)}"
    if was_done:
        return f"{opening}, as the episode is over by then. Raise max_turns, or move the goal that ends it to the end."
    if (guard := max(episode["minefield"], episode["barrier"])) != NONE:
        return f"{opening}, as {call.tool.name} runs into {shown(world.guards[guard].name)}. Check its `when`."
    if not episode["failed"]:
        return f"the call {shown(goal.call)} succeeds, but a goal with `otherwise` must be bound to fail."
    return (
        f"{opening}, as {call.tool.name} needs {shown(task.unmet_need(call, int(episode['state'])))}. Add that to the "
        "task's facts, or add an earlier goal or a tool that brings it about. Such a tool must not change the records."
    )
