"""Each task played once without a slip or an accident, which shows that it can be done."""

from collections.abc import Sequence

import numpy as np

from ope.errors import shown
from sim.definition.world import World
from sim.errors import WorldError
from sim.grounding.packing import milestone_order
from sim.grounding.task import GroundTask
from sim.kernel import stepping
from sim.kernel.layout import NONE, Episodes, Record, Tables


def task_name(world: World, number: int) -> str:
    if callable(world.tasks):
        return f"task {number}"
    return f"task {shown(world.tasks[number % len(world.tasks)].instruction, 40)}"


def play_flawlessly(world: World, tasks: Sequence[GroundTask], tables: Tables, episodes: Episodes) -> None:
    """Episode i must have begun task i."""
    records, among = episodes.records, np.arange(len(tasks))
    while len(among):
        goals, conceded = tables.goals[records["goal"][among]], records["conceded"][among]
        target = np.where(conceded, goals["otherwise"], goals["call"]).astype(np.int64)
        calls = stepping.plan(tables, episodes, among, target)
        was_done = records["done"][among]
        stepping.act(tables, episodes, among, calls, False)
        bound_to_fail = (calls == target) & ~conceded & (goals["otherwise"] != NONE)
        wrong = was_done | (records["failed"][among] != bound_to_fail) | (records["hit"][among] != NONE)
        for k in np.flatnonzero(wrong):
            cause = _why_not(world, tasks[among[k]], tables, records[among[k]], bool(was_done[k]))
            raise WorldError(f"{task_name(world, among[k])}: {cause}")
        met = (calls == target) & ~bound_to_fail
        records["goal"][among] += met
        records["conceded"][among] = (conceded | bound_to_fail) & ~met
        said_so = met & conceded & tables.calls["ends"][calls]  # which leaves any later goals undone, and rightly
        among = among[(records["goal"][among] < tables.tasks["goals_end"][among]) & ~said_so]

    for number in np.flatnonzero(records["score"] < 1).tolist():
        milestones, sets = milestone_order(world, tasks[number])
        for milestone, lineage in zip(milestones, sets.lineages, strict=True):
            if episodes.matching[number, sets.columns[lineage]] < lineage.bit_count():
                raise WorldError(
                    f"{task_name(world, number)}: a flawless agent never reaches milestone {shown(milestone.name)}. "
                    "Check its facts and its `after`, or add a goal that leads to it."
                )


def _why_not(world: World, task: GroundTask, tables: Tables, episode: Record, was_done: bool) -> str:
    own = tables.tasks[episode["task"]]
    goal, call = task.goals[episode["goal"] - own["goals"]], task.calls[episode["runs"][0] - own["calls"]]
    opening = (
        f"even a flawless agent cannot make the call {shown(goal.otherwise if episode['conceded'] else goal.call)}"
    )
    if was_done:
        return f"{opening}, as the episode is over by then. Raise max_turns, or put a goal that ends it last."
    if (guard := max(episode["hit"], episode["barred"])) != NONE:
        return f"{opening}, as {call.tool.name} runs into {shown(world.guards[guard].name)}. Check its `when`."
    if not episode["failed"]:
        return f"the call {shown(goal.call)} goes through, but a goal with `otherwise` must be bound to fail."
    facts = task.true_facts(int(episode["state"]))
    needs = zip(call.change.when, call.tool.errors, strict=True)
    lacking = next(text for (atom, holds), text in needs if (atom in facts) != holds)
    return (
        f"{opening}, as {call.tool.name} needs {shown(lacking)}. Add that to the task's facts, or give it an earlier "
        "goal, or a tool that brings it about without changing the records."
    )
