"""Building a world from plain settings, which come from a TOML file or from the options after a world's name."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, asdict, fields, is_dataclass, replace
from typing import Any, TypeVar, get_type_hints

from ope.errors import choices, listed, shown
from ope.files.settings import validation_message
from sim.definition.actors import Agent, Feedback, Reviewer
from sim.definition.world import Effect, Goal, Guard, Milestone, Task, Thing, Tool, World
from sim.errors import WorldError

T = TypeVar("T")

_TYPES = get_type_hints(World) | {"tasks": list[Task]}
_REQUIRED = [field.name for field in fields(World) if field.default is field.default_factory is MISSING]
# The class of the entries under each key, so that an error can suggest one of its fields.
_ENTRIES: dict[object, Any] = {"tools": Tool, "effects": Effect, "tasks": Task, "goals": Goal, "things": Thing}
_ENTRIES |= {"milestones": Milestone, "minefields": Guard, "constraints": Guard, "barriers": Guard}
_EVERY_REVIEWER = "reviewer"


def world_from(settings: Mapping[str, Any], base: World | None = None, other_keys: Iterable[str] = ()) -> World:
    """Return a new world from settings, or a copy of `base` with those settings changed.

    Most keys replace the field of that name. Three kinds of table change single fields instead: `agent` changes the
    agent, `reviewer` changes every reviewer, and a treatment's name changes that treatment. `other_keys` are keys that
    the caller has handled, which an error may suggest for a misspelt one.
    """
    actors = ("agent", "profiles", "treatments")
    given = {k: _validate(_TYPES[k], value, k) for k, value in settings.items() if k in _TYPES and k not in actors}
    if settings.keys() & {"treatments", "features", "observed"}:
        given.setdefault("candidates", {})  # the base's candidates were written for its own arms and features
    world = replace(base or World("", (), (), (), ()), **given)
    if "treatments" in settings:
        entries = settings["treatments"] if isinstance(settings["treatments"], list) else [settings["treatments"]]
        world = replace(world, treatments=[_read_treatment(world, each) for each in entries])

    # A missing key is most often a misspelt one, so unknown keys are reported first.
    names = [*_TYPES, _EVERY_REVIEWER, *(treatment.name for treatment in world.treatments)]
    if unknown := [key for key in settings if key not in names]:
        key = unknown[0]
        owners = [k for k, kind in {"agent": Agent, _EVERY_REVIEWER: Reviewer}.items() if key in get_type_hints(kind)]
        hint = f"Did you mean '{owners[0]}.{key}'?" if owners else choices(key, [*other_keys, *names])
        raise WorldError(f"{shown(key)} is not a setting of a world. {hint}")
    if base is None and (missing := [name for name in _REQUIRED if name not in given]):
        raise WorldError(f"it has no {missing[0]}. A world needs facts, records, tools and tasks, or else a `base`.")

    # New profiles start from the changed agent, and `agent = "NAME"` may then select one of them.
    changes = settings.get("agent", {})
    agent = _read_agent(world, changes) if changes and isinstance(changes, dict) else world.agent
    tables = _as_table(settings.get("profiles", {}), "profiles")
    profiles = {name: _override(agent, table, f"profiles.{name}") for name, table in tables.items()}
    world = replace(world, profiles={**world.profiles, **profiles})
    if not isinstance(changes, dict):
        agent = _read_agent(world, {"profile": changes})
    return replace(world, agent=agent, treatments=_override_treatments(world, settings))


def _read_agent(world: World, changes: dict[str, Any]) -> Agent:
    """Return the world's agent, or the profile that `changes` names, with the other changes applied."""
    changes, agent = dict(changes), world.agent
    if "profile" in changes:
        if (name := str(changes.pop("profile"))) not in world.profiles:
            raise WorldError(f"there is no agent profile {shown(name)}. {choices(name, world.profiles)}")
        agent = world.profiles[name]
    return _override(agent, changes, "agent")


def _read_treatment(world: World, entry: object) -> Reviewer | Feedback:
    """Return the treatment that a table defines, or the world's treatment of that name. Only feedback has a `text`."""
    if isinstance(entry, dict):
        return _validate(Feedback if "text" in entry else Reviewer, entry, "treatments")
    named = {treatment.name: treatment for treatment in world.treatments}
    if str(entry) not in named:
        raise WorldError(f"there is no treatment {shown(entry)}. {choices(str(entry), named)}")
    return named[str(entry)]


def _override_treatments(world: World, settings: Mapping[str, Any]) -> list[Reviewer | Feedback]:
    """Return the treatments, changed first by the table `reviewer` and then by the table of each one's name."""
    if _EVERY_REVIEWER in settings and not any(isinstance(each, Reviewer) for each in world.treatments):
        raise WorldError(f"it has no reviewer. Its treatments are {listed(each.name for each in world.treatments)}.")
    treatments = []
    for treatment in world.treatments:
        for key in [_EVERY_REVIEWER, treatment.name] if isinstance(treatment, Reviewer) else [treatment.name]:
            if key in settings and key not in _TYPES:
                treatment = _override(treatment, settings[key], key)
        treatments.append(treatment)
    return treatments


def _as_table(value: object, key: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise WorldError(f"{key} is {shown(value)}, but must be a table of settings, as in {key}.NAME = VALUE.")
    return value


def _override(part: T, changes: object, key: str) -> T:
    """Return a copy of a dataclass, with the fields in the table `changes` validated and replaced."""
    return _validate(type(part), asdict(part) | _as_table(changes, key), key)  # type: ignore[call-overload]


def _validate(hint: Any, value: object, key: str) -> Any:
    """Convert the value of the setting `key` to the type `hint`, or raise a `WorldError` that locates the mistake."""
    from pydantic import TypeAdapter, ValidationError

    try:
        # Strict mode builds a dataclass from a table only when the input is JSON.
        return TypeAdapter(hint).validate_json(json.dumps(value, default=str), strict=True, extra="forbid")
    except ValidationError as invalid:
        # Each member of a union reports its own error. The deepest one is from the member that the user meant.
        fault = max(invalid.errors(), key=lambda fault: len(_path(value, fault)))
    path = _path(value, fault)
    place = key + "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in path)
    owner = next((_ENTRIES[part] for part in reversed([key, *path[:-1]]) if part in _ENTRIES), hint)
    known = [field.name for field in fields(owner)] if is_dataclass(owner) else []
    belongs_at_top = bool(path) and path[-1] in _TYPES and path[-1] not in known
    raise WorldError(validation_message(fault, place, known, belongs_at_top))


def _path(value: Any, fault: Any) -> list[str | int]:
    """Return the keys and indices that lead to a pydantic error, without the names of union members."""
    path = []
    for part in fault["loc"]:
        if (isinstance(value, dict) and part in value) or (isinstance(value, list) and isinstance(part, int)):
            path.append(part)
            value = value[part]
    return [*path, fault["loc"][-1]] if fault["type"] == "missing" else path
