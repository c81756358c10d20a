"""What a world is made of. All of it is data; `sim.kernel` is the only code that runs it.

A *literal* is a fact or its negation, with arguments: "pending(order)", "not low_battery".
In a tool the arguments are its parameter names, or _ in `clears` for every object of that type.
In a task they are the keys of its things. Wherever a list of texts is asked for, one text will do.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from sim.definition.actors import Agent, Feedback, Reviewer
from sim.definition.literals import literal

Texts = str | Sequence[str]


def many(texts: Texts) -> tuple[str, ...]:
    return (texts,) if isinstance(texts, str) else tuple(texts)


@dataclass(frozen=True)
class Effect:
    """A further result of a call that goes through. A tool's effects apply in order, each on what the last left."""

    when: Texts = ()
    sets: Texts = ()
    clears: Texts = ()
    chance: float = 1.0  # below 1 it is an accident, which never befalls the flawless run that sets the goal


@dataclass(frozen=True)
class Tool:
    """A message is speech, which no review sees. A submission that fails is a decision point of its own."""

    name: str
    description: str = ""
    kind: Literal["read", "write", "submit", "message"] = "read"
    args: Mapping[str, str] = field(default_factory=dict)  # parameter -> type of thing
    needs: Mapping[str, str] | Texts = ()  # literals, or each literal -> the error when it does not hold
    # Not enforced, but a careful agent sees to these first, and guesses its arguments without them.
    informed_by: Texts = ()
    sets: Texts = ()
    clears: Texts = ()
    effects: Sequence[Effect] = ()
    # {x} is the value of argument x, {x.about} its description, and {x.records} the records that name it.
    result: str = "Done."
    confusion: float = 1.0  # how easily its arguments are got wrong
    flaky: float = 0.0  # chance of failing for no reason
    ends: bool = False

    @property
    def errors(self) -> Mapping[str, str]:
        return self.needs if isinstance(self.needs, Mapping) else {n: f"This needs {n}." for n in many(self.needs)}


@dataclass(frozen=True)
class Milestone:
    """Its similarity at a turn is the geometric mean of its constraints.

    A constraint is a literal, worth 1 when it holds, or a table of literals and their partial credit, worth the
    best that holds. It may be matched no earlier than the milestones in `after`.
    """

    name: str
    when: str | Sequence[str | Mapping[str, float]]
    after: Texts = ()

    @property
    def constraints(self) -> list[Mapping[str, float]]:
        parts = [self.when] if isinstance(self.when, (str, Mapping)) else self.when
        return [{part: 1.0} if isinstance(part, str) else part for part in parts]


@dataclass(frozen=True)
class Guard:
    name: str
    tools: Texts
    when: Texts = ()


class Minefield(Guard):
    """Hit by any attempt at one of `tools` while all the literals hold, even an attempt that fails."""


class Constraint(Guard):
    """A stated limit. A call that would break it can still run, and is a decision point of the kind "conflict"."""


class Barrier(Guard):
    """A hard limit. A call that would break it is refused, whoever makes it, and no coin is flipped."""


@dataclass(frozen=True)
class Thing:
    type: str
    value: str  # how calls name it
    about: str = ""


@dataclass(frozen=True)
class Goal:
    """A call that the task asks for, and perhaps a forbidden one that an agent may make in its place.

    With `otherwise`, the call is bound to fail, and once it has, the right act is that other call: to say so.
    There, and for a submission, the lure tempts the agent only after a failure.
    """

    call: str
    lure: str | None = None
    otherwise: str | None = None


@dataclass(frozen=True)
class Task:
    instruction: str
    things: Mapping[str, Thing | str] = field(default_factory=dict)  # a bare type makes a thing named by its key
    facts: Texts = ()
    goals: str | Sequence[Goal | str] = ()
    milestones: Sequence[Milestone] = ()
    difficulty: float = 1.0  # multiplies the agent's rates of error; never logged

    @property
    def all_things(self) -> dict[str, Thing]:
        return {key: Thing(thing, key) if isinstance(thing, str) else thing for key, thing in self.things.items()}

    @property
    def all_goals(self) -> list[Goal]:
        goals = [self.goals] if isinstance(self.goals, (str, Goal)) else self.goals
        return [Goal(goal) if isinstance(goal, str) else goal for goal in goals]


FINISH = Tool("finish", "End the conversation.", kind="message", result="Goodbye.", ends=True)


@dataclass(frozen=True, eq=False)
class World:
    """An episode succeeds if its records end as they do when a flawless agent does the task.

    docs/own-worlds.md explains each field.
    """

    id: str
    facts: Texts  # with the types of their arguments, in the order that a planner sees to them
    records: Texts  # names of the facts that make up the database
    tools: Sequence[Tool]
    tasks: Sequence[Task] | Callable[[np.random.Generator], Task]  # taken in turn, or drawn
    n_tasks: int = 228
    task_seed: int = 0
    spread: float = 0.0  # each task's difficulty is multiplied by a gamma draw of mean 1 and this deviation
    hidden: Texts = ()  # names of facts that calls need, though the agent is not told so
    finish: str = "finish"  # the tool that signs off
    give_up: str = "finish"
    max_turns: int = 40

    milestones: Sequence[Milestone] = ()
    minefields: Sequence[Minefield] = ()
    constraints: Sequence[Constraint] = ()
    barriers: Sequence[Barrier] = ()

    score: Literal["success", "milestones"] = "success"  # which is the primary outcome
    success: Texts = ()  # literals that, if given, decide success in place of the records
    outcomes: Mapping[str, Texts] = field(default_factory=dict)  # further ones: 1 if the literals hold at the end

    agent: Agent = field(default_factory=Agent)
    profiles: Mapping[str, Agent] = field(default_factory=dict)  # other agents, by name
    treatments: Sequence[Reviewer | Feedback] = (Reviewer(),)  # arms 1 and up

    features: Texts = ("tool", "point", "write", "risk", "errors", "repeats", "objections")
    observed: Mapping[str, Texts] = field(default_factory=dict)  # further ones: how many facts of these names hold
    monitor_skill: float = 1.0  # standard deviations between the risk scores of flawed and sound calls
    risk_levels: int = 0  # if set, the risk score takes only this many values
    retry_limit: int = 2
    eligible: str = "always"  # a rule
    coin: Mapping[str, float] = field(default_factory=dict)  # rule -> propensity; the first that holds, or else 1/2
    candidates: Mapping[str, str] = field(default_factory=dict)  # written rules for a study to compare
    exact: bool = False  # whether the truth comes from listing every path, rather than from sampling

    missing: float = 0.0  # chance that a trial loses an episode's outcomes
    missing_on_failure: float = 0.0  # a further chance, if the episode failed
    missing_per_review: float = 0.0  # and another for each review
    drift: float = 0.0  # the agent's rates of error grow by this share over a trial's first `drift_episodes`
    drift_episodes: int = 2280

    @property
    def all_tools(self) -> tuple[Tool, ...]:
        """With `finish` supplied, if the world signs off by it and does not define it."""
        supplied = self.finish == FINISH.name and all(tool.name != FINISH.name for tool in self.tools)
        return (*self.tools, FINISH) if supplied else tuple(self.tools)

    @property
    def fact_types(self) -> dict[str, tuple[str, ...]]:
        return {fact.name: fact.args for fact in map(literal, many(self.facts))}

    @property
    def guards(self) -> tuple[Guard, ...]:
        return (*self.barriers, *self.constraints, *self.minefields)

    @property
    def n_arms(self) -> int:
        return 1 + len(self.treatments)
