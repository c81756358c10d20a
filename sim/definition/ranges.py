"""The values that each setting of a world may take."""

import math
from collections.abc import Iterator
from numbers import Integral, Real
from typing import Any

from ope.errors import choices, shown
from sim.definition.actors import Agent, Feedback, Reviewer
from sim.definition.world import Effect, Milestone, Task, Tool, World, many
from sim.errors import WorldError, within
from sim.kernel.layout import KINDS

MAX_TASKS, MAX_TURNS = 100_000, 2000

_CHANCE, _SIZE = (0.0, 1.0), (0.0, 1e6)
_AGENT_CHANCES = "wrong_argument skip forbidden loop stop near_miss guess deference foresight candour batching"


def _each(names: str, allowed: tuple[Any, ...]) -> dict[str, tuple[Any, ...]]:
    return dict.fromkeys(names.split(), allowed)


# Whole-number limits ask for a whole number, and texts list the choices.
_ALLOWED: dict[type, dict[str, tuple[Any, ...]]] = {
    Agent: _each(_AGENT_CHANCES, _CHANCE) | _each("rattled care", _SIZE) | {"patience": (0, MAX_TURNS)},
    Reviewer: _each("miss false_alarm botch hang_up timeout", _CHANCE)
    | _each("cost delay deadline", _SIZE)
    | {"complacency": (-1.0, 10.0), "fallback": ("approve", "ask", "block")},
    Feedback: _each("wrong_argument forbidden stop candour cost delay", _SIZE),
    Tool: {"kind": KINDS, "confusion": _SIZE, "flaky": _CHANCE},
    Effect: {"chance": _CHANCE},
    Task: {"difficulty": _SIZE},
    World: _each("missing missing_on_failure missing_per_review", _CHANCE)
    | _each("max_turns retry_limit", (1, MAX_TURNS))
    | {"n_tasks": (1, MAX_TASKS), "task_seed": (0, 2**63), "spread": (0.0, 10.0), "score": ("success", "milestones")}
    | {"monitor_skill": (-20.0, 20.0), "risk_levels": (0, 20), "drift": (-1.0, 1e3), "drift_episodes": (1, 10**9)},
}


def check_ranges(part: Any) -> None:
    for name, allowed in _ALLOWED.get(type(part), {}).items():
        check_value(name, getattr(part, name), allowed)
    if isinstance(part, Reviewer):
        for verdict in many(part.verdicts) or ("",):
            check_value("verdicts", verdict, ("replace", "ask", "block"))
    if isinstance(part, Milestone):
        for credit in (credit for constraint in part.constraints for credit in constraint.values()):
            check_value("a partial credit", credit, _CHANCE)
    if isinstance(part, World):
        for rule, chance in part.coin.items():
            check_value(f"the coin for {shown(rule)}", chance, _CHANCE)
    for place, inner in _parts_of(part):
        with within(place):
            check_ranges(inner)


def check_value(name: str, value: Any, allowed: tuple[Any, ...]) -> None:
    if isinstance(allowed[0], str):
        if value not in allowed:
            raise WorldError(f"{name} is {shown(value)}. {choices(str(value), allowed)}")
        return
    (low, high), whole = allowed, isinstance(allowed[0], int)
    is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not (is_number and low <= value <= high and math.isfinite(value)):
        kind = "a whole number" if whole else "a chance" if allowed == _CHANCE else "a number"
        raise WorldError(
            f"{name} is {value if is_number else shown(value)}, but must be {kind} from {low:,g} to {high:,.0f}."
        )


def _parts_of(part: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(part, World):
        yield "agent", part.agent
        yield from ((f"profile {shown(name)}", agent) for name, agent in part.profiles.items())
        yield from ((f"treatment {shown(treatment.name)}", treatment) for treatment in part.treatments)
        yield from ((f"tool {shown(tool.name)}", tool) for tool in part.tools)
    if isinstance(part, (World, Task)):
        yield from ((f"milestone {shown(milestone.name)}", milestone) for milestone in part.milestones)
    if isinstance(part, Tool):
        yield from ((f"effect {k + 1}", effect) for k, effect in enumerate(part.effects))
