"""The values that pass between an agent, a trial and a reviewer."""

import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from ope.errors import InputError, choices, shown

KINDS = ("approve", "replace", "ask", "block")

Arguments = Mapping[str, Any]
Features = Mapping[str, Any]


@dataclass(frozen=True)
class Call:
    """A tool call that an agent proposes.

    Attributes:
        tool: The tool's name.
        arguments: Its arguments, by name.
    """

    tool: str
    arguments: Arguments = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not (isinstance(self.tool, str) and isinstance(self.arguments, (dict, Mapping))):
            raise InputError('A call has a name and a dict of arguments, as in Call("look", {"id": 7}).')


@dataclass(frozen=True)
class Verdict:
    """A reviewer's answer about a proposed call.

    Attributes:
        kind: "approve" runs the call, and "replace" runs it with new `arguments`. "ask" and "block" withhold it, and
            give the agent `message` in its place.
        message: The question for "ask", or the reason for "block".
        arguments: For "replace", all of the call's new arguments. For a batch, give a list with one dict per call.
        rest_of_episode: For "block", whether to also withhold the same call each time that the episode repeats it.
        costs: What the review cost. For example, `{"tokens": 900}` becomes the log's column `cost_tokens`.

    Examples:
        >>> import stepin
        >>> verdict = stepin.Verdict("replace", arguments={"amount": 100}, costs={"tokens": 900})
    """

    kind: str
    message: str = ""
    _: KW_ONLY
    arguments: Arguments | Sequence[Arguments] | None = None
    rest_of_episode: bool = False
    costs: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise InputError(f"There is no verdict {shown(self.kind)}. {choices(str(self.kind), KINDS)}")
        if (self.kind == "replace") != (self.arguments is not None):
            raise InputError('New arguments go with "replace", and only with it: Verdict("replace", arguments={...}).')
        if not isinstance(self.message, str) or (self.kind == "ask" and not self.message):
            raise InputError('A verdict\'s message is text, and "ask" needs one: Verdict("ask", "Which order?").')
        if self.rest_of_episode and self.kind != "block":
            raise InputError('rest_of_episode goes with "block" only.')
        if not all(math.isfinite(amount) for amount in self.costs.values()):
            raise InputError(f"A verdict's costs are {shown(self.costs)}. Give each a finite number.")


@dataclass(frozen=True)
class Turn:
    """An earlier decision of the episode, as it was known when the current call was proposed.

    Attributes:
        calls: The calls as they ran, or as they were proposed if they were withheld.
        withheld: What the agent was told if the calls were withheld, and otherwise None.
        result: The result that was passed to `Decision.record`.
        error: Whether the call failed, or None if no result had been recorded.
    """

    calls: tuple[Call, ...]
    withheld: str | None
    result: Any
    error: bool | None


@dataclass(frozen=True)
class Request:
    """What a reviewer sees, with secrets removed. Live, shadow and replayed reviews of a call get the same request.

    Attributes:
        calls: The proposed calls. There is more than one only in a batch.
        features: The decision's features, except `reviews`.
        context: The `context` that was passed to `Episode.decide`.
        history: Up to 100 of the episode's latest decisions, oldest first.
        task: The episode's task.
    """

    calls: tuple[Call, ...]
    features: Features = field(default_factory=dict)
    context: Any = None
    history: tuple[Turn, ...] = ()
    task: str | None = None

    @property
    def call(self) -> Call:
        """The proposed call, or the first call of a batch."""
        return self.calls[0]


Reviewer = Callable[[Request], Verdict | str | Awaitable[Verdict | str]]
