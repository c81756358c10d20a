"""Mistakes in a world's names and structure, caught before anything runs."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from graphlib import CycleError, TopologicalSorter

from ope.errors import choices, shown
from ope.log.columns import has_role
from sim.definition.literals import literal
from sim.definition.ranges import check_ranges
from sim.definition.world import Barrier, Constraint, Effect, Milestone, Minefield, Task, Texts, Tool, World, many
from sim.errors import WorldError
from sim.kernel.layout import FEATURES, MAX_OBSERVED, MAX_TREATMENTS

MAX_THINGS = 200
PLACEHOLDER = re.compile(r"\{(\w+)(?:\.(about|records))?\}")
_BUILT_IN_OUTCOMES = ("success", "milestones", "no_minefield", "minefield_hits", "turns")

Signatures = Mapping[str, tuple[str, ...]]


def check_world(world: World) -> None:
    check_ranges(world)
    facts, tools = world.fact_types, {tool.name: tool for tool in world.all_tools}
    _distinct([literal(fact).name for fact in many(world.facts)], "facts")
    _distinct([tool.name for tool in world.all_tools], "tools")
    named = {"records": world.records, "hidden": world.hidden}
    for where, names in (named | {f"observed {name}": names for name, names in world.observed.items()}).items():
        for name in many(names):
            _known(name, facts, where, "fact")
    if not world.records and not world.success:
        raise WorldError("records is empty, so every episode would succeed. List the facts that must end right.")
    for tool in world.all_tools:
        _check_tool(tool, facts)
    for field, kind in {"minefields": Minefield, "constraints": Constraint, "barriers": Barrier}.items():
        for guard in (guard for guard in getattr(world, field) if type(guard) is not kind):
            raise WorldError(f"{field} holds a {type(guard).__name__}. Make each of them with sim.{kind.__name__}.")
    for guard in world.guards:
        where = f"{type(guard).__name__.lower()} {shown(guard.name)}"
        for name in many(guard.tools):
            _known(name, tools, where, "tool")
            _typed(guard.when, facts, tools[name].args, where)
    for name in (world.finish, world.give_up):
        _known(name, tools, "finish or give_up", "tool")
        if tools[name].args or not tools[name].ends:
            raise WorldError(f"tool {shown(name)} signs off or gives up, so it must have `ends` and no arguments.")
    if not callable(world.tasks) and not 1 <= len(world.tasks) <= world.n_tasks:
        raise WorldError(f"it lists {len(world.tasks)} tasks. List from 1 to n_tasks ({world.n_tasks}) of them.")
    if not 1 <= len(world.treatments) <= MAX_TREATMENTS:
        raise WorldError(f"it has {len(world.treatments)} treatments. Give it from 1 to {MAX_TREATMENTS}.")
    _distinct([treatment.name for treatment in world.treatments], "treatments")
    _check_columns(world)


def _check_tool(tool: Tool, facts: Signatures) -> None:
    where = f"tool {shown(tool.name)}"
    for name in (tool.name, *tool.args):
        if not name.isidentifier():
            raise WorldError(f"in {where}, {shown(name)} is not one word. Use a letter, then letters, digits or _.")
    _typed([*tool.errors, *many(tool.informed_by)], facts, tool.args, where)
    for effect in (Effect((), tool.sets, tool.clears), *tool.effects):
        _typed([*many(effect.when), *many(effect.sets)], facts, tool.args, where)
        _typed(effect.clears, facts, tool.args, where, wildcard=True)
        _affirmed([*many(effect.sets), *many(effect.clears)], where, "Name the fact alone, in sets or in clears.")
    for text in (tool.result, *tool.errors.values()):
        for name, _ in PLACEHOLDER.findall(text):
            _known(name, tool.args, f"the text of {where}", "argument")


def _check_columns(world: World) -> None:
    for name in many(world.features):
        _known(name, FEATURES, "features", "feature")
    if len(world.observed) > MAX_OBSERVED:
        raise WorldError(f"it observes {len(world.observed)} features, over the limit of {MAX_OBSERVED}. Drop some.")
    taken = [name for name in world.observed if name in FEATURES or has_role(name)]
    for name in taken + [name for name in world.outcomes if name in _BUILT_IN_OUTCOMES]:
        raise WorldError(f"the name {shown(name)} is taken by a column of the log. Choose another.")
    for name in (*world.observed, *world.outcomes):
        if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name):
            raise WorldError(
                f"{shown(name)} names a column, so write it in lower-case letters and digits, joined by _."
            )


def check_task(world: World, task: Task) -> None:
    if not isinstance(task, Task):
        raise WorldError(f"it is a {type(task).__name__}. Make each task with sim.Task.")
    check_ranges(task)
    facts, types = world.fact_types, {key: thing.type for key, thing in task.all_things.items()}
    if len(types) > MAX_THINGS:
        raise WorldError(f"it has {len(types):,} things, over the limit of {MAX_THINGS}. Give it fewer.")
    _distinct([f"{thing.type} {thing.value}" for thing in task.all_things.values()], "things")
    if not task.goals:
        raise WorldError("it has no goals. Give it at least one call to make.")
    _typed(task.facts, facts, types, "its facts")
    _affirmed(many(task.facts), "its facts", "Leave out the facts that do not hold.")
    milestones = (*world.milestones, *task.milestones)
    _distinct([milestone.name for milestone in milestones], "milestones")
    for milestone in milestones:
        literals = [text for constraint in milestone.constraints for text in constraint]
        _typed(literals, facts, types, f"milestone {shown(milestone.name)}")
    parents_first(milestones)
    if world.score == "milestones" and not milestones:
        raise WorldError("it has no milestones, but the world is scored by them. Add some, or score by success.")
    for name, texts in {"success": world.success, **world.outcomes}.items():
        _typed(texts, facts, types, f"the outcome {shown(name)}")
    signatures = {tool.name: tuple(tool.args.values()) for tool in world.all_tools}
    calls = [call for goal in task.all_goals for call in (goal.call, goal.lure, goal.otherwise) if call is not None]
    _typed(calls, signatures, types, "its goals", noun="tool")
    _affirmed(calls, "its goals", "Make a call to avoid a lure or a minefield.")


def parents_first(milestones: Iterable[Milestone]) -> list[Milestone]:
    named = {milestone.name: milestone for milestone in milestones}
    parents = {name: many(milestone.after) for name, milestone in named.items()}
    for name, its_parents in parents.items():
        for parent in its_parents:
            _known(parent, named, f"milestone {shown(name)}", "milestone")
    try:
        return [named[name] for name in TopologicalSorter(parents).static_order()]
    except CycleError as cycle:
        path = " -> ".join(map(shown, cycle.args[1]))
        raise WorldError(f"the milestones form a cycle ({path}). Remove one `after`.") from None


def _known(name: str, known: Iterable[str], where: str, noun: str) -> None:
    if name not in known:
        raise WorldError(f"in {where}, there is no {noun} {shown(name)}. {choices(name, known)}")


def _distinct(names: list[str], plural: str) -> None:
    if len(set(names)) < len(names):
        raise WorldError(f"two {plural} are named {shown(Counter(names).most_common(1)[0][0])}. Rename one.")


def _affirmed(texts: Iterable[str], where: str, fix: str) -> None:
    for text in texts:
        if not literal(text).holds:
            raise WorldError(f"in {where}, {shown(text)} cannot start with `not`. {fix}")


def _typed(
    texts: Texts,
    signatures: Signatures,
    types: Mapping[str, str],
    where: str,
    noun: str = "fact",
    wildcard: bool = False,
) -> None:
    for text in many(texts):
        _, name, args = literal(text)
        _known(name, signatures, where, noun)
        wanted = signatures[name]
        for arg in args:
            if not (wildcard and arg == "_"):
                _known(arg, types, f"{where}, {shown(text)}", "thing or argument")
        if len(args) != len(wanted) or any(
            types.get(arg, kind) != kind for arg, kind in zip(args, wanted, strict=True)
        ):
            raise WorldError(
                f"in {where}, {shown(text)} does not fit {name}({', '.join(wanted)}). Give it things of those types."
            )
