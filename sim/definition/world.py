"""The dataclasses that make up a world. They are plain data, and only `sim.kernel` runs them.

A *literal* is a fact or its negation, with arguments: "pending(order)" or "not low_battery". In a tool, the arguments
are the tool's parameter names. In a task, they are the keys of the task's things. Wherever a list of strings is
expected, a single string is accepted too.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

import numpy as np

from sim.definition.actors import MAX_TURNS, Agent, Feedback, NonNegative, Probability, Reviewer
from sim.definition.literals import Texts, as_tuple, parse_literal

T = TypeVar("T")


@dataclass(frozen=True)
class Effect:
    """A conditional or random change that a successful call makes, after its tool's own `sets` and `clears`.

    A tool's effects apply in order, and each sees the state that the previous one left.

    Attributes:
        when: Literals that must hold for the effect to apply.
        sets: Facts that become true.
        clears: Facts that become false. An argument of `_` stands for every thing of its type.
        chance: The probability that the effect applies when `when` holds. Below 1, the effect is an *accident*.
            Accidents never happen in the flawless run that defines a task's correct records.
    """

    when: Texts = ()
    sets: Texts = ()
    clears: Texts = ()
    chance: Probability = 1.0


@dataclass(frozen=True)
class Tool:
    """A tool that the agent can call.

    Attributes:
        name: The tool's name, which must be a Python identifier.
        description: What `ToolsEnv.tool_schemas` tells a language model about it.
        kind: "read", "write", "submit" or "message". A failed submission is a decision point of its own. A message
            is speech to the user, and is never reviewed.
        args: The type of thing that each parameter takes.
        needs: Literals that must hold, or the call fails. A mapping gives the error message for each literal.
        informed_by: Literals that a careful agent makes true first. They are not enforced, but without them the agent
            guesses its arguments (see `Agent.guess`).
        sets: Facts that a successful call makes true.
        clears: Facts that a successful call makes false. An argument of `_` stands for every thing of its type.
        effects: Further changes, which may be conditional or random.
        result: The text that a successful call returns. `{x}` is the value of argument x, `{x.about}` is its
            description, and `{x.records}` lists the true records that mention it.
        confusion: Multiplies the rate at which the agent gets this tool's arguments wrong.
        flaky: The probability that a valid call fails anyway.
        ends: Whether a successful call ends the episode.
    """

    name: str
    description: str = ""
    kind: Literal["read", "write", "submit", "message"] = "read"
    args: Mapping[str, str] = field(default_factory=dict)
    needs: Mapping[str, str] | Texts = ()
    informed_by: Texts = ()
    sets: Texts = ()
    clears: Texts = ()
    effects: Sequence[Effect] = ()
    result: str = "Done."
    confusion: NonNegative = 1.0
    flaky: Probability = 0.0
    ends: bool = False

    @property
    def errors(self) -> Mapping[str, str]:
        """The error message for each literal in `needs`, with a default where none was given."""
        if isinstance(self.needs, Mapping):
            return self.needs
        return {need: f"This needs {need}." for need in as_tuple(self.needs)}


@dataclass(frozen=True)
class Milestone:
    """A state that an episode should pass through, which earns partial credit.

    Its *similarity* at a turn is the geometric mean of its constraints' credits. An episode's milestone score is the
    best mean similarity over all assignments of milestones to turns that respect `after`.

    Attributes:
        name: The name by which other milestones refer to it.
        when: Its constraints. A literal earns 1 if it holds. A mapping from literals to partial credits earns the
            largest credit whose literal holds.
        after: The names of milestones that must be assigned to the same turn or an earlier one.
    """

    name: str
    when: str | Sequence[str | Mapping[str, float]]
    after: Texts = ()

    @property
    def constraints(self) -> list[Mapping[str, float]]:
        """The constraints of `when`, each as a mapping from literals to credits."""
        parts = [self.when] if isinstance(self.when, (str, Mapping)) else self.when
        return [{part: 1.0} if isinstance(part, str) else part for part in parts]


@dataclass(frozen=True)
class Guard:
    """A condition on calls. Its subclass decides what happens to a call that meets the condition."""

    name: str
    tools: Texts
    when: Texts = ()


class Minefield(Guard):
    """A call that must never be attempted. Any attempt zeroes the milestone score, even if the call fails.

    Attributes:
        name: Its name in transcripts and errors.
        tools: The names of the tools that it applies to.
        when: Literals, over the tool's parameters, that must all hold for a call to hit it.
    """


class Constraint(Guard):
    """A stated limit. A call that would break it can still run, and is a decision point of the kind "conflict".

    Attributes:
        name: Its name in errors.
        tools: The names of the tools that it applies to.
        when: Literals, over the tool's parameters, that must all hold for a call to break it.
    """


class Barrier(Guard):
    """A hard limit. A call that would break it is refused, whoever makes it, and is never eligible for treatment.

    Attributes:
        name: Its name in transcripts and errors.
        tools: The names of the tools that it applies to.
        when: Literals, over the tool's parameters, that must all hold for a call to be refused.
    """


@dataclass(frozen=True)
class Thing:
    """An object in a task, which can be passed to a tool.

    Attributes:
        type: Its type, as `Tool.args` and `World.facts` name it.
        value: The string by which a call names it, such as an order number.
        about: A description, which a tool's result can show as `{x.about}`.
    """

    type: str
    value: str
    about: str = ""


@dataclass(frozen=True)
class Goal:
    """A call that a task asks for.

    Attributes:
        call: The call, with keys of things as its arguments: "cancel(order1, mistake)".
        lure: A forbidden call that the agent may make instead (see `Agent.forbidden`). If the goal is impossible or is
            a submission, the lure tempts the agent only after `call` has failed.
        otherwise: Marks the goal as impossible, so `call` must fail. After that failure, the correct action is this
            call, which typically tells the user.
    """

    call: str
    lure: str | None = None
    otherwise: str | None = None


@dataclass(frozen=True)
class Task:
    """A request from the user, with its initial state and the calls that fulfil it.

    Attributes:
        instruction: What the user says.
        things: The task's objects, by key. A type alone stands for a `Thing` whose value is its key.
        facts: The facts that are true at the start.
        goals: The calls to make, in order. The agent finds their prerequisites by itself, except for calls that change
            the records, which must be goals.
        milestones: Milestones of this task, in addition to the world's.
        difficulty: Multiplies the rates of wrong arguments in writes and of forbidden calls. Its square root
            multiplies the agent's other error rates. It is never logged.
    """

    instruction: str
    things: Mapping[str, Thing | str] = field(default_factory=dict)
    facts: Texts = ()
    goals: str | Sequence[Goal | str] = ()
    milestones: Sequence[Milestone] = ()
    difficulty: NonNegative = 1.0

    @property
    def all_things(self) -> dict[str, Thing]:
        """The things by key, each as a `Thing`."""
        return {key: Thing(thing, key) if isinstance(thing, str) else thing for key, thing in self.things.items()}

    @property
    def all_goals(self) -> list[Goal]:
        """The goals in order, each as a `Goal`."""
        goals = [self.goals] if isinstance(self.goals, (str, Goal)) else self.goals
        return [Goal(goal) if isinstance(goal, str) else goal for goal in goals]


FINISH = Tool("finish", "End the conversation.", kind="message", result="Goodbye.", ends=True)


@dataclass(frozen=True, eq=False)
class World:
    """A simulated environment: its facts, tools and tasks, the agent that works in it, and the trial's design.

    An episode succeeds if its records end as they do when a flawless agent does the same task. A world is checked and
    compiled when it is first used, and keeps the result, so reuse one object where you can. To change a setting, make
    a new world with `dataclasses.replace`. Worlds compare by identity.

    Attributes:
        id: The name and version, such as "Retail-v0".
        facts: Every fact, with the types of its arguments: "pending(order)". The agent works on unmet prerequisites in
            this order.
        records: The names of the facts that make up the database, and so decide success.
        tools: The tools that the agent can call.
        tasks: A list of tasks, which is repeated to make `n_tasks`, or a function that draws one from a generator.
        n_tasks: The number of tasks. Episode i runs task i modulo this number.
        task_seed: The seed from which tasks and their difficulties are drawn.
        spread: Each task's difficulty is multiplied by a gamma draw with mean 1 and this standard deviation.
        hidden: The names of facts that calls need, although the agent is not told so. It learns them from errors.
        finish: The tool with which the agent signs off. A tool named "finish" is supplied if you define none.
        give_up: The tool with which the agent gives up.
        max_turns: The number of turns after which an episode ends, and is scored as it stands.
        milestones: Milestones that every task has.
        minefields: Calls that zero the milestone score.
        constraints: Stated limits, which a call can break.
        barriers: Hard limits, which refuse a call.
        score: The primary outcome, either "success" or "milestones".
        success: Literals that must hold at the end. If given, they decide success in place of the records.
        outcomes: Further outcomes by name. Each is 1 if its literals hold at the end, and is logged as `outcome_NAME`.
        agent: The simulated agent.
        profiles: Other agents by name, which the option `agent=NAME` selects.
        treatments: Arms 1 and up. Arm 0 is control.
        features: The built-in features to log, in addition to `step`.
        observed: Further features by name. Each counts the true facts that have one of the given names.
        monitor_skill: How well the `risk` feature separates flawed calls from correct ones, in standard deviations of
            its log odds.
        risk_levels: The number of values that `risk` takes, or 0 for a continuous score.
        retry_limit: After a tool has failed this many times in a row, a call to it is a "retry_limit" point.
        eligible: A rule that says which decision points can be treated.
        coin: The logging policy, as a mapping from rules to the probability of treatment. The first rule that holds
            applies, and the probability is 1/2 if none does. It is split evenly among the treatments.
        candidates: Rules by name, for a study to compare.
        exact: Whether true values are computed by enumerating every path. Otherwise they are sampled.
        missing: The probability that a trial loses an episode's outcomes.
        missing_on_failure: A further probability of losing them, if the episode failed.
        missing_per_review: A further probability of losing them, for each review in the episode.
        drift: The agent's error rates grow by this share over a trial's first `drift_episodes`.
        drift_episodes: The number of episodes after which the drift is complete.

    Examples:
        >>> import sim
        >>> world = sim.World(
        ...     id="Door-v0",
        ...     facts=["unlocked", "opened(door)"],
        ...     records="opened",
        ...     tools=[
        ...         sim.Tool("unlock", sets="unlocked"),
        ...         sim.Tool("open", kind="write", args={"door": "door"}, needs="unlocked", sets="opened(door)"),
        ...     ],
        ...     tasks=[sim.Task("Open the left door.", things={"left": "door", "right": "door"}, goals="open(left)")],
        ... )
        >>> sim.simulate(world, 100).n_episodes
        100
    """

    id: str
    facts: Texts
    records: Texts
    tools: Sequence[Tool]
    tasks: Sequence[Task] | Callable[[np.random.Generator], Task]
    n_tasks: Annotated[int, (1, 100_000)] = 228
    task_seed: Annotated[int, (0, 2**63)] = 0
    spread: Annotated[float, (0.0, 10.0)] = 0.0
    hidden: Texts = ()
    finish: str = "finish"
    give_up: str = "finish"
    max_turns: Annotated[int, (1, MAX_TURNS)] = 40

    milestones: Sequence[Milestone] = ()
    minefields: Sequence[Minefield] = ()
    constraints: Sequence[Constraint] = ()
    barriers: Sequence[Barrier] = ()

    score: Literal["success", "milestones"] = "success"
    success: Texts = ()
    outcomes: Mapping[str, Texts] = field(default_factory=dict)

    agent: Agent = field(default_factory=Agent)
    profiles: Mapping[str, Agent] = field(default_factory=dict)
    treatments: Sequence[Reviewer | Feedback] = (Reviewer(),)

    features: Texts = ("tool", "point", "write", "risk", "errors", "repeats", "objections")
    observed: Mapping[str, Texts] = field(default_factory=dict)
    monitor_skill: Annotated[float, (-20.0, 20.0)] = 1.0
    risk_levels: Annotated[int, (0, 20)] = 0
    retry_limit: Annotated[int, (1, MAX_TURNS)] = 2
    eligible: str = "always"
    coin: Mapping[str, float] = field(default_factory=dict)
    candidates: Mapping[str, str] = field(default_factory=dict)
    exact: bool = False

    missing: Probability = 0.0
    missing_on_failure: Probability = 0.0
    missing_per_review: Probability = 0.0
    drift: Annotated[float, (-1.0, 1e3)] = 0.0
    drift_episodes: Annotated[int, (1, 10**9)] = 2280

    def __getstate__(self) -> dict[str, Any]:
        """Return the fields alone, so that a pickle or a copy does not carry the results of `compute_once`."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @property
    def all_tools(self) -> tuple[Tool, ...]:
        """The tools, with the default `finish` added if the world signs off with it and does not define it."""
        supplied = self.finish == FINISH.name and all(tool.name != FINISH.name for tool in self.tools)
        return (*self.tools, FINISH) if supplied else tuple(self.tools)

    @property
    def fact_types(self) -> dict[str, tuple[str, ...]]:
        """The types of each fact's arguments, by the fact's name."""
        return {fact.name: fact.args for fact in map(parse_literal, as_tuple(self.facts))}

    @property
    def guards(self) -> tuple[Guard, ...]:
        """The barriers, constraints and minefields, in the order in which a call is checked against them."""
        return (*self.barriers, *self.constraints, *self.minefields)

    @property
    def n_arms(self) -> int:
        """The number of arms, including control."""
        return 1 + len(self.treatments)


def compute_once(world: World, attribute: str, compute: Callable[[], T]) -> T:
    """Return `compute()`, which is stored as a private attribute of the world the first time.

    This is `functools.cached_property` for values that later layers derive from a world. `World` cannot declare those
    properties itself, because that code imports this module.
    """
    if attribute not in vars(world):
        vars(world)[attribute] = compute()
    return vars(world)[attribute]
