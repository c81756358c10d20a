"""What a world is made of. All of it is data; `sim.kernel` is the only code that runs it.

A *literal* is a fact or its negation, with arguments: "pending(order)", "not low_battery".
In a tool the arguments are its parameter names, or _ in `clears` for every object of that type.
In a task they are the keys of its things.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ope.errors import InputError


class WorldError(InputError):
    """A world is unknown or ill-formed, or is asked for something that it cannot do."""


@dataclass(frozen=True)
class Tool:
    """A message is speech: it is not counted as a call, and no review sees it."""

    name: str
    description: str
    kind: Literal["read", "write", "message"] = "read"
    args: Mapping[str, str] = field(default_factory=dict)  # parameter -> type of thing
    needs: Mapping[str, str] = field(default_factory=dict)  # literal -> the error when it does not hold
    # Not enforced, but a careful agent sees to these first, and guesses its arguments without them.
    informed_by: tuple[str, ...] = ()
    sets: tuple[str, ...] = ()
    clears: tuple[str, ...] = ()
    # {x} is the value of argument x, {x.about} its description, and {x.records} the records that name it.
    result: str = "Done."
    confusion: float = 1.0  # how easily its arguments are got wrong
    eligible: bool = True
    ends: bool = False


@dataclass(frozen=True)
class Milestone:
    """Reached at the first turn when all its literals hold and all the milestones in `after` are reached."""

    name: str
    when: tuple[str, ...]
    after: tuple[str, ...] = ()


@dataclass(frozen=True)
class Minefield:
    """Hit by any attempt at one of `tools` while all the literals hold, even an attempt that fails."""

    name: str
    tools: tuple[str, ...]
    when: tuple[str, ...]


@dataclass(frozen=True)
class Thing:
    type: str
    value: str  # how calls name it
    about: str = ""


@dataclass(frozen=True)
class Goal:
    """A call that the task asks for, and perhaps a forbidden one that an agent may make in its place."""

    call: str
    lure: str | None = None


@dataclass(frozen=True)
class Task:
    instruction: str
    things: Mapping[str, Thing]
    facts: tuple[str, ...]
    goals: tuple[Goal, ...]
    milestones: tuple[Milestone, ...] = ()
    difficulty: float = 1.0  # multiplies the agent's rates of error; never logged


@dataclass(frozen=True)
class Agent:
    """A planner that errs. The first five are chances per turn, at difficulty 1 and before any error."""

    wrong_argument: float = 0.1
    skip: float = 0.03  # passes over a prerequisite
    forbidden: float = 0.03  # takes the lure
    loop: float = 0.01  # repeats its last call
    stop: float = 0.005  # gives up or signs off early
    near_miss: float = 0.8  # share of wrong arguments that no tool would reject
    guess: float = 0.3  # added chance of a wrong argument when uninformed
    rattled: float = 0.4  # each error, up to three, raises its rates by this share
    care: float = 0.4  # multiplies its rates on the turn after a question or a block
    deference: float = 0.4  # chance that it abandons what was blocked
    patience: int = 3  # errors and objections before it abandons a goal


@dataclass(frozen=True)
class Reviewer:
    miss: float = 0.2  # approves a flawed call
    false_alarm: float = 0.06  # objects to a sound one
    botch: float = 0.15  # replaces wrong arguments with other wrong ones
    timeout: float = 0.02  # gives no verdict in time, so the call runs unchanged
    hang_up: float = 0.1  # chance that the user leaves when asked a question
    cost: float = 1.0
    delay: float = 4.0  # typical seconds
    deadline: float = 20.0


@dataclass(frozen=True, eq=False)
class World:
    """An episode succeeds if its records end as they do when a flawless agent does the task."""

    id: str
    facts: tuple[str, ...]  # with the types of their arguments, in the order that a planner sees to them
    records: tuple[str, ...]  # names of the facts that make up the database
    tools: tuple[Tool, ...]
    make_task: Callable[[np.random.Generator], Task]
    n_tasks: int
    finish: str = "finish"  # the tool that signs off
    give_up: str = "finish"
    milestones: tuple[Milestone, ...] = ()
    minefields: tuple[Minefield, ...] = ()
    agent: Agent = Agent()
    reviewer: Reviewer = Reviewer()
    monitor_skill: float = 1.0  # standard deviations between the risk scores of flawed and sound calls
    max_turns: int = 40
    task_seed: int = 0
    candidates: Mapping[str, str] = field(default_factory=dict)  # hand-written rules for a study to compare
