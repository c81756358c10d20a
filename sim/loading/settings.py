"""A world from plain settings, such as a TOML file holds, or the same laid over another world."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, asdict, fields, is_dataclass, replace
from typing import Any, TypeVar, get_type_hints

from ope.errors import choices, listed, shown
from ope.files.settings import explained
from sim.definition.actors import Agent, Feedback, Reviewer
from sim.definition.world import Effect, Goal, Guard, Milestone, Task, Thing, Tool, World
from sim.errors import WorldError

T = TypeVar("T")

_HINTS = get_type_hints(World) | {"tasks": list[Task]}
_REQUIRED = [field.name for field in fields(World) if field.default is field.default_factory is MISSING]
_PARTS: dict[object, Any] = {"tools": Tool, "effects": Effect, "tasks": Task, "goals": Goal, "things": Thing}
_PARTS |= {"milestones": Milestone, "minefields": Guard, "constraints": Guard, "barriers": Guard}
_EVERY_REVIEWER = "reviewer"


def world_from(settings: Mapping[str, Any], base: World | None = None, dials: Iterable[str] = ()) -> World:
    """Each key replaces the base's field, but for the tables `agent`, `reviewer` and a treatment's name.

    Those change single settings: of the agent, of every reviewer, and of that treatment. `dials` are other
    keys that a misspelt one may have meant.
    """
    actors = ("agent", "profiles", "treatments")
    given = {k: _typed(_HINTS[k], value, k) for k, value in settings.items() if k in _HINTS and k not in actors}
    missing = [] if base else [name for name in _REQUIRED if name not in given]
    if settings.keys() & {"treatments", "features", "observed"}:
        given.setdefault("candidates", {})  # the base's were written for its own arms and features
    # A misspelt key is the likelier cause of a missing one, so that is reported first.
    world = replace(base or World("", (), (), (), ()), **given)
    if "treatments" in settings:
        entries = settings["treatments"] if isinstance(settings["treatments"], list) else [settings["treatments"]]
        world = replace(world, treatments=[_treatment(world, each) for each in entries])
    names = [*_HINTS, _EVERY_REVIEWER, *(treatment.name for treatment in world.treatments)]
    for key in (key for key in settings if key not in names):
        owners = [k for k, kind in {"agent": Agent, _EVERY_REVIEWER: Reviewer}.items() if key in get_type_hints(kind)]
        hint = f"Did you mean '{owners[0]}.{key}'?" if owners else choices(key, [*dials, *names])
        raise WorldError(f"{shown(key)} is not a setting of a world. {hint}")
    if missing:
        raise WorldError(f"it has no {missing[0]}. A world needs facts, records, tools and tasks, or else a `base`.")

    agent = _agent(world, settings["agent"]) if isinstance(settings.get("agent"), dict) else world.agent
    profiles = _table(settings.get("profiles", {}), "profiles")
    profiles = {
        **world.profiles,
        **{name: _changed(agent, each, f"profiles.{name}") for name, each in profiles.items()},
    }
    world = replace(world, agent=agent, profiles=profiles)
    if not isinstance(settings.get("agent", {}), dict):
        world = replace(world, agent=_agent(world, {"profile": settings["agent"]}))
    return replace(world, treatments=_adjusted(world, settings))


def _agent(world: World, changes: dict[str, Any]) -> Agent:
    changes, agent = dict(changes), world.agent
    if "profile" in changes:
        if (name := str(changes.pop("profile"))) not in world.profiles:
            raise WorldError(f"there is no agent profile {shown(name)}. {choices(name, world.profiles)}")
        agent = world.profiles[name]
    return _changed(agent, changes, "agent")


def _treatment(world: World, settings: object) -> Reviewer | Feedback:
    """By its name in the base world, or in full. Only feedback has a text."""
    if isinstance(settings, dict):
        return _typed(Feedback if "text" in settings else Reviewer, settings, "treatments")
    named = {treatment.name: treatment for treatment in world.treatments}
    if str(settings) not in named:
        raise WorldError(f"there is no treatment {shown(settings)}. {choices(str(settings), named)}")
    return named[str(settings)]


def _adjusted(world: World, settings: Mapping[str, Any]) -> list[Reviewer | Feedback]:
    if _EVERY_REVIEWER in settings and not any(isinstance(each, Reviewer) for each in world.treatments):
        raise WorldError(f"it has no reviewer. Its treatments are {listed(each.name for each in world.treatments)}.")
    adjusted = []
    for treatment in world.treatments:
        for key in dict.fromkeys([_EVERY_REVIEWER] * isinstance(treatment, Reviewer) + [treatment.name]):
            if key in settings and key not in _HINTS:
                treatment = _changed(treatment, settings[key], key)
        adjusted.append(treatment)
    return adjusted


def _table(value: object, key: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise WorldError(f"{key} is {shown(value)}, but must be a table of settings, as in {key}.NAME = VALUE.")
    return value


def _changed(part: T, changes: object, key: str) -> T:
    return _typed(type(part), asdict(part) | _table(changes, key), key)  # type: ignore[call-overload]


def _typed(hint: Any, value: object, key: str) -> Any:
    from pydantic import TypeAdapter, ValidationError

    try:
        # As JSON, because only then does strict mode build a dataclass from a table.
        return TypeAdapter(hint).validate_json(json.dumps(value, default=str), strict=True, extra="forbid")
    except ValidationError as invalid:
        # Each member of a union has its complaint, and the one that got furthest is the one that was meant.
        fault, path = max(((fault, _path(value, fault)) for fault in invalid.errors()), key=lambda pair: len(pair[1]))
    place = key + "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in path)
    owner = next((_PARTS[part] for part in reversed([key, *path[:-1]]) if part in _PARTS), hint)
    known = [field.name for field in fields(owner)] if is_dataclass(owner) else []
    raise WorldError(explained(fault, place, known, bool(path) and path[-1] in _HINTS and path[-1] not in known))


def _path(value: Any, fault: Any) -> list[str | int]:
    """The fault's location, less the names of union members."""
    path = []
    for part in fault["loc"]:
        if (isinstance(value, dict) and part in value) or (isinstance(value, list) and isinstance(part, int)):
            path.append(part)
            value = value[part]
    return [*path, fault["loc"][-1]] if fault["type"] == "missing" else path
