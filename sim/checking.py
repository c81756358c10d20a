"""Mistakes in a world's definition, caught before anything runs."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from graphlib import CycleError, TopologicalSorter

from ope.errors import choices, shown
from sim.literals import literal
from sim.world import Milestone, Task, World, WorldError

_NOT_CHANCES = ("rattled", "care", "patience", "cost", "delay", "deadline")


def check_world(world: World) -> None:
    facts, tools = _fact_types(world), {tool.name: tool for tool in world.tools}
    for name in world.records:
        _known(name, facts, "the records", "fact")
    for tool in world.tools:
        _typed([*tool.needs, *tool.informed_by, *tool.sets], facts, tool.args, f"tool {tool.name}")
        _typed(tool.clears, facts, tool.args, f"tool {tool.name}", wildcard=True)
    for minefield in world.minefields:
        for name in minefield.tools:
            _known(name, tools, f"minefield {minefield.name}", "tool")
            _typed(minefield.when, facts, tools[name].args, f"minefield {minefield.name}")
    for name in (world.finish, world.give_up):
        _known(name, tools, "finish or give_up", "tool")
        if tools[name].args or not tools[name].ends:
            raise WorldError(f"tool {name} signs off or gives up, so it must have ends=True and no arguments.")
    for name, value in (asdict(world.agent) | asdict(world.reviewer)).items():
        if not 0 <= value <= (float("inf") if name in _NOT_CHANCES else 1):
            raise WorldError(f"{name} is {value}. Chances run from 0 to 1, and no setting is negative.")


def check_task(world: World, task: Task) -> None:
    types = {key: thing.type for key, thing in task.things.items()}
    if not task.goals:
        raise WorldError("it has no goals. Give it at least one call to make.")
    _typed(task.facts, _fact_types(world), types, "its facts")
    for milestone in (*world.milestones, *task.milestones):
        _typed(milestone.when, _fact_types(world), types, f"milestone {milestone.name}")
    signatures = {tool.name: tuple(tool.args.values()) for tool in world.tools}
    calls = [call for goal in task.goals for call in (goal.call, goal.lure) if call]
    _typed(calls, signatures, types, "its goals", noun="tool")


def parents_first(milestones: Iterable[Milestone]) -> list[Milestone]:
    named = {milestone.name: milestone for milestone in milestones}
    for milestone in named.values():
        for parent in milestone.after:
            _known(parent, named, f"milestone {milestone.name}", "milestone")
    try:
        return [named[name] for name in TopologicalSorter({m.name: m.after for m in named.values()}).static_order()]
    except CycleError as cycle:
        raise WorldError(f"the milestones form a cycle ({' -> '.join(cycle.args[1])}). Remove one `after`.") from None


def _fact_types(world: World) -> dict[str, tuple[str, ...]]:
    return {fact.name: fact.args for fact in map(literal, world.facts)}


def _known(name: str, known: Iterable[str], where: str, noun: str) -> None:
    if name not in known:
        raise WorldError(f"in {where}, there is no {noun} {shown(name)}. {choices(name, known)}")


def _typed(
    texts: Iterable[str],
    signatures: Mapping[str, tuple[str, ...]],
    types: Mapping[str, str],
    where: str,
    noun: str = "fact",
    wildcard: bool = False,
) -> None:
    for text in texts:
        _, name, args = literal(text)
        _known(name, signatures, where, noun)
        wanted = signatures[name]
        fits = len(args) == len(wanted) and all(
            types.get(arg) == kind or (wildcard and arg == "_") for arg, kind in zip(args, wanted, strict=True)
        )
        if not fits:
            raise WorldError(
                f"in {where}, {shown(text)} does not fit {name}({', '.join(wanted)}). Give it things of those types."
            )
