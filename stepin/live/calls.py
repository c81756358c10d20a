"""The values that pass between an agent, a trial and a reviewer."""

import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

from ope.errors import InputError, choices, shown
from ope.log.calls import Arguments, Call, Features, Request, Turn

__all__ = ["KINDS", "Arguments", "Call", "Features", "Request", "Reviewer", "Turn", "Verdict"]

KINDS = ("approve", "replace", "ask", "block")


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


Reviewer = Callable[[Request], Verdict | str | Awaitable[Verdict | str]]
