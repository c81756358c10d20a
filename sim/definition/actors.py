"""The simulated agent, and the treatments that a trial can draw for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal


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
    foresight: float = 0.3  # chance that it knows the world's hidden dependencies from the start
    candour: float = 0.4  # chance, on each turn after a hopeless call has failed, that it says so
    batching: float = 0.0  # chance that it proposes together the calls of one tool that are ready


@dataclass(frozen=True)
class Reviewer:
    """Approves a call, replaces its arguments, withholds it and asks the user, or blocks it."""

    name: str = "review"
    miss: float = 0.2  # approves a flawed call
    false_alarm: float = 0.06  # objects to a sound one
    botch: float = 0.15  # replaces wrong arguments by a guess
    hang_up: float = 0.1  # chance that the user leaves when asked a question
    verdicts: str | Sequence[str] = ("replace", "ask", "block")  # how it may object
    timeout: float = 0.02  # gives no verdict in time
    fallback: Literal["approve", "ask", "block"] = "approve"  # what happens then
    complacency: float = 0.0  # each approval raises the agent's rates of error by this share, so approvals matter
    cost: float = 1.0
    delay: float = 4.0  # typical seconds
    deadline: float = 20.0


@dataclass(frozen=True)
class Feedback:
    """A message to the agent. It stops no call, and multiplies the agent's rates until the next failed submission."""

    name: str
    text: str
    wrong_argument: float = 1.0
    forbidden: float = 1.0
    stop: float = 1.0
    candour: float = 1.0
    cost: float = 1.0
    delay: float = 0.5
