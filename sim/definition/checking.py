"""Checks on a world's values, names and structure, which run before any episode does."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Any, Literal, get_args, get_origin

from ope.errors import choices, shown
from ope.log.columns import has_role
from sim.definition.actors import Reviewer
from sim.definition.limits import BITS, FEATURES, MAX_OBSERVED, MAX_TREATMENTS
from sim.definition.literals import Texts, as_tuple, parse_literal
from sim.definition.world import Barrier, Constraint, Effect, Milestone, Minefield, Task, Tool, World
from sim.errors import PROBABILITY, WorldError, check_value, within

MAX_THINGS = 200
PLACEHOLDER = re.compile(r"\{(\w+)(?:\.(about|records))?\}")
_BUILT_IN_OUTCOMES = ("success", "milestones", "no_minefield", "minefield_hits", "turns")

Signatures = Mapping[str, tuple[str, ...]]  # the argument types of each fact or tool


def check_world(world: World) -> None:
    """Raise a `WorldError` for the first mistake in a world. `check_task` checks each of its tasks."""
    _check_ranges(world)
    facts, tools = world.fact_types, {tool.name: tool for tool in world.all_tools}
    _check_distinct([parse_literal(fact).name for fact in as_tuple(world.facts)], "facts")
    _check_distinct([tool.name for tool in world.all_tools], "tools")
    _check_known(world.records, facts, "records", "fact")
    _check_known(world.hidden, facts, "hidden", "fact")
    for feature, names in world.observed.items():
        _check_known(names, facts, f"observed {feature}", "fact")
    if not world.records and not world.success:
        raise WorldError("records is empty, so every episode would succeed. List the facts that decide success.")
    for tool in world.all_tools:
        _check_tool(tool, facts)
    for field, kind in {"minefields": Minefield, "constraints": Constraint, "barriers": Barrier}.items():
        for guard in getattr(world, field):
            if type(guard) is not kind:
                raise WorldError(f"{field} holds a {type(guard).__name__}. Make each of them with sim.{kind.__name__}.")
            where = f"{kind.__name__.lower()} {shown(guard.name)}"
            _check_known(guard.tools, tools, where, "tool")
            for name in as_tuple(guard.tools):
                _check_types(guard.when, facts, tools[name].args, where)
    for name in (world.finish, world.give_up):
        _check_known([name], tools, "finish or give_up", "tool")
        if tools[name].args or not tools[name].ends:
            raise WorldError(f"tool {shown(name)} signs off or gives up, so it must have `ends` and no arguments.")
    if not callable(world.tasks) and not 1 <= len(world.tasks) <= world.n_tasks:
        raise WorldError(f"it lists {len(world.tasks)} tasks. List from 1 to n_tasks ({world.n_tasks}) of them.")
    if not 1 <= len(world.treatments) <= MAX_TREATMENTS:
        raise WorldError(f"it has {len(world.treatments)} treatments. Give it from 1 to {MAX_TREATMENTS}.")
    _check_distinct([treatment.name for treatment in world.treatments], "treatments")
    _check_columns(world)


def check_task(world: World, task: Task, facts: Signatures) -> None:
    """Raise a `WorldError` for the first mistake in a task. `facts` is `world.fact_types`."""
    if not isinstance(task, Task):
        raise WorldError(f"it is a {type(task).__name__}. Make each task with sim.Task.")
    _check_ranges(task)
    types = {key: thing.type for key, thing in task.all_things.items()}
    if len(types) > MAX_THINGS:
        raise WorldError(f"it has {len(types):,} things, over the limit of {MAX_THINGS}. Give it fewer.")
    _check_distinct([f"{thing.type} {thing.value}" for thing in task.all_things.values()], "things")
    if not task.goals:
        raise WorldError("it has no goals. Give it at least one call to make.")
    _check_types(task.facts, facts, types, "its facts", if_negated="Leave out the facts that do not hold.")
    milestones = (*world.milestones, *task.milestones)
    _check_distinct([milestone.name for milestone in milestones], "milestones")
    for milestone in milestones:
        literals = [text for constraint in milestone.constraints for text in constraint]
        _check_types(literals, facts, types, f"milestone {shown(milestone.name)}")
    if world.score == "milestones" and not milestones:
        raise WorldError("it has no milestones, but the world is scored by them. Add some, or score by success.")
    for name, texts in {"success": world.success, **world.outcomes}.items():
        _check_types(texts, facts, types, f"the outcome {shown(name)}")
    tools = {tool.name: tuple(tool.args.values()) for tool in world.all_tools}
    calls = [call for goal in task.all_goals for call in (goal.call, goal.lure, goal.otherwise) if call is not None]
    _check_types(calls, tools, types, "its goals", "tool", if_negated="To forbid a call, use a lure or a minefield.")


def sort_milestones(world: World, task: Task) -> tuple[list[Milestone], tuple[int, ...]]:
    """Return a task's milestones in topological order, and each one's parents as a mask over that order.

    A milestone's parents are those in its `after`. An unknown parent or a cycle raises a `WorldError`.
    """
    named = {milestone.name: milestone for milestone in (*world.milestones, *task.milestones)}
    if len(named) > BITS:
        raise WorldError(f"it has {len(named)} milestones, over the limit of {BITS}. Merge some.")
    parents = {name: as_tuple(milestone.after) for name, milestone in named.items()}
    for name in named:
        _check_known(parents[name], named, f"milestone {shown(name)}", "milestone")
    try:
        bit = {name: 1 << k for k, name in enumerate(TopologicalSorter(parents).static_order())}
    except CycleError as cycle:
        path = " -> ".join(map(shown, cycle.args[1]))
        raise WorldError(f"the milestones form a cycle ({path}). Remove one `after`.") from None
    return [named[name] for name in bit], tuple(sum({bit[parent] for parent in parents[name]}) for name in bit)


def _check_ranges(part: Any) -> None:
    """Check each field of a dataclass against the range or choices in its type, and then check its nested parts."""
    for name, field in getattr(part, "__dataclass_fields__", {}).items():
        if (origin := get_origin(field.type)) in (Annotated, Literal):
            arguments = get_args(field.type)
            check_value(name, getattr(part, name), arguments[1] if origin is Annotated else arguments)
    if isinstance(part, Reviewer):
        for verdict in as_tuple(part.verdicts) or ("",):
            check_value("verdicts", verdict, ("replace", "ask", "block"))
    if isinstance(part, Milestone):
        for constraint in part.constraints:
            for credit in constraint.values():
                check_value("a partial credit", credit, PROBABILITY)
    nested: list[tuple[str, Any]] = []  # each dataclass inside this one, with the name by which an error refers to it
    if isinstance(part, World):
        for rule, propensity in part.coin.items():
            check_value(f"the coin for {shown(rule)}", propensity, PROBABILITY)
        nested = [("agent", part.agent), *((f"profile {shown(name)}", each) for name, each in part.profiles.items())]
    for noun in ("treatment", "tool", "milestone"):
        nested += [(f"{noun} {shown(each.name)}", each) for each in getattr(part, f"{noun}s", ())]
    nested += [(f"effect {k}", each) for k, each in enumerate(getattr(part, "effects", ()), start=1)]
    for place, each in nested:
        with within(place):
            _check_ranges(each)


def _check_tool(tool: Tool, facts: Signatures) -> None:
    where, fix = f"tool {shown(tool.name)}", "Name the fact alone, in sets or in clears."
    for name in (tool.name, *tool.args):
        if not name.isidentifier():
            raise WorldError(f"in {where}, {shown(name)} is not one word. Use a letter, then letters, digits or _.")
    _check_types([*tool.errors], facts, tool.args, where)
    for effect in (Effect(tool.informed_by, tool.sets, tool.clears), *tool.effects):
        _check_types(effect.when, facts, tool.args, where)
        _check_types(effect.sets, facts, tool.args, where, if_negated=fix)
        _check_types(effect.clears, facts, tool.args, where, if_negated=fix, wildcard=True)
    for text in (tool.result, *tool.errors.values()):
        _check_known([name for name, _ in PLACEHOLDER.findall(text)], tool.args, f"the text of {where}", "argument")


def _check_columns(world: World) -> None:
    """Check the features and outcomes, whose names become columns of the log."""
    _check_known(world.features, FEATURES, "features", "feature")
    if len(world.observed) > MAX_OBSERVED:
        raise WorldError(f"it observes {len(world.observed)} features, over the limit of {MAX_OBSERVED}. Drop some.")
    taken = [name for name in world.observed if name in FEATURES or has_role(name)]
    taken += [name for name in world.outcomes if name in _BUILT_IN_OUTCOMES]
    if taken:
        raise WorldError(f"the name {shown(taken[0])} is taken by a column of the log. Choose another.")
    for name in (*world.observed, *world.outcomes):
        if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name):
            raise WorldError(f"{shown(name)} names a column, so use lower-case letters and digits, joined by _.")


def _check_known(names: Texts, known: Iterable[str], where: str, noun: str) -> None:
    for name in as_tuple(names):
        if name not in known:
            raise WorldError(f"in {where}, there is no {noun} {shown(name)}. {choices(name, known)}")


def _check_distinct(names: list[str], plural: str) -> None:
    if len(set(names)) < len(names):
        raise WorldError(f"two {plural} are named {shown(Counter(names).most_common(1)[0][0])}. Rename one.")


def _check_types(
    texts: Texts,
    signatures: Signatures,
    types: Mapping[str, str],
    where: str,
    noun: str = "fact",
    if_negated: str = "",
    wildcard: bool = False,
) -> None:
    """Check that each literal names a known fact or tool, and has arguments of the right types.

    Args:
        texts: The literals.
        signatures: The facts or tools that they may name.
        types: The type of each thing or parameter that may be an argument.
        where: The place that an error names.
        noun: What `signatures` holds, for errors.
        if_negated: If given, "not" is refused, and this is the advice in the error.
        wildcard: Whether `_` is a valid argument.
    """
    for text in as_tuple(texts):
        holds, name, args = parse_literal(text)
        _check_known(name, signatures, where, noun)
        wanted = signatures[name]
        if unknown := [arg for arg in args if arg not in types and not (wildcard and arg == "_")]:
            _check_known(unknown, types, f"{where}, {shown(text)}", "thing or argument")
        mistyped = any(types.get(arg, kind) != kind for arg, kind in zip(args, wanted, strict=False))
        if mistyped or len(args) != len(wanted):
            raise WorldError(
                f"in {where}, {shown(text)} does not fit {name}({', '.join(wanted)}). Give it things of those types."
            )
        if if_negated and not holds:
            raise WorldError(f"in {where}, {shown(text)} cannot start with `not`. {if_negated}")
