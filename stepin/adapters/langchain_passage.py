"""What has been decided about one of a LangChain model's calls, while the user's middleware pass it on."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stepin.live.calls import Call
from stepin.live.decision import Decision

_CHANGED_AGAIN = Decision((), "A reviewer changed this call, and a middleware then changed it again. It was not run.")


class Restart(BaseException):
    """Unwinds the user's middleware, so that a reviewer's replacement can go through them from the start.

    Calling them again from within would deadlock one that holds a lock, and multiply the attempts of one that retries.
    It is not an `Exception`, so that their error handlers let it by.
    """


class Ruling(NamedTuple):
    """A decision, its key, and a copy of the call that it lets run."""

    key: str
    decision: Decision
    call: Call | None


@dataclass(eq=False)
class Passage:
    """One of the model's calls on its way through the middleware, which may send it to the tool several times.

    Attributes:
        replacement: The ruling by which a reviewer has replaced the call. A passage has at most one.
        successes: How many times the tool has run without an error. It is part of a decision's key: a middleware that
            repeats a failed call is retrying it, and one that repeats a successful call is making another.
        results: By the key of each decision: it, the latest result, and whether that was an error.
        superseded: The keys of decisions whose call was then edited, and so never ran.
        decided: The keys of all the decisions that have been made.
    """

    replacement: Ruling | None = None
    successes: int = 0
    results: dict[str, tuple[Decision, Any, bool]] = field(default_factory=dict)
    superseded: set[str] = field(default_factory=set)
    decided: set[str] = field(default_factory=set)

    def standing_ruling(self, call: Call) -> Ruling | None:
        """Return the ruling that a replacement implies for this call, or None if the call needs its own decision."""
        if self.replacement is None or self.replacement.call is None or self.successes:
            return None
        wanted = self.replacement.call
        if call == wanted:
            return self.replacement
        # Arguments that a middleware adds, such as a user's id, leave the reviewer's intact, but must meet the barrier.
        kept = Call(call.tool, {name: value for name, value in call.arguments.items() if name in wanted.arguments})
        return None if kept == wanted else Ruling("", _CHANGED_AGAIN, None)

    def ruling(self, key: str, call: Call, decision: Decision) -> Ruling:
        """Return the ruling of a new decision on this call, or raise `Restart` if that replaces it."""
        self.decided.add(key)
        if decision.call is None:
            return Ruling(key, decision, None)
        is_replaced = decision.verdict is not None and decision.verdict.kind == "replace"
        if not is_replaced or (self.replacement and not self.successes and decision.call == self.replacement.call):
            return Ruling(key, decision, Call(call.tool, snapshot(call.arguments)))
        if self.replacement or self.successes:  # Starting again might never end, or might repeat what has run.
            return Ruling(key, _CHANGED_AGAIN, None)
        self.replacement = Ruling(key, decision, Call(call.tool, snapshot(decision.call.arguments)))
        raise Restart

    def record_results(self) -> None:
        for key, (decision, result, error) in self.results.items():
            if key not in self.superseded:
                decision.record(result, error)


# The calls that gates have let through to the running code, outermost first. Those of sub-agents come last.
CLEARED: ContextVar[tuple[tuple[Passage, Ruling], ...]] = ContextVar("cleared", default=())


def snapshot(value: Any) -> Any:
    """Copy nested dicts and lists, so that an edit in place shows. Other objects, such as a client, may not copy."""
    if isinstance(value, dict):
        return {name: snapshot(each) for name, each in value.items()}
    return [snapshot(each) for each in value] if isinstance(value, list) else value
