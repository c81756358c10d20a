"""A person at the terminal as the reviewer."""

import json
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from ope.errors import printable
from stepin.live.calls import Request, Verdict

_TURNS_SHOWN = 3
_ONE_AT_A_TIME = threading.Lock()


# A trial's phase hashes its reviewer's compiled code, which includes the docstring and the names that it uses. Any edit
# to this function would split users' running trials, so its full docstring is set below.
def terminal_reviewer(request: Request) -> Verdict:
    """Asks at the terminal. The cost `attention` is the person's own seconds, without any wait for their turn."""
    with _ONE_AT_A_TIME:
        start = time.monotonic()
        _show("context", request.context)
        for turn in request.history[-_TURNS_SHOWN:]:
            _show("earlier", [[call.tool, call.arguments] for call in turn.calls], turn.withheld or turn.result)
        for call in request.calls:
            _show("PROPOSED", call.tool, call.arguments)
        while (answer := _answer(len(request.calls))) is None:
            pass
        return Verdict(**answer, costs={"attention": time.monotonic() - start})


terminal_reviewer.__doc__ = """Show the request on standard error, and ask the person at the terminal for a verdict.

Args:
    request: The call to review.

Returns:
    The person's verdict. Its cost `attention` is the seconds that they took, without any wait behind other reviews.
"""


def _show(label: str, *values: object) -> None:
    if any(value is not None for value in values):
        text = " ".join(json.dumps(value, ensure_ascii=False) for value in values)
        print(f"{label}:", printable(text), file=sys.stderr)


def _ask(question: str) -> str:
    print(question, end=" ", file=sys.stderr, flush=True)
    if not (line := sys.stdin.readline()):
        raise EOFError("nobody is at the terminal")
    return line.strip()


def _answer(calls: int) -> dict[str, Any] | None:
    """Ask once, and return the arguments of a `Verdict`, or None if the answer was not understood."""
    choice = _ask("[a]pprove, [r]eplace, ask a [q]uestion, [b]lock, or block for the whole [e]pisode?").lower()[:1]
    if choice == "a":
        return {"kind": "approve"}
    if choice in ("b", "e"):
        return {"kind": "block", "message": _ask("Tell the agent why:"), "rest_of_episode": choice == "e"}
    if choice == "q" and (question := _ask("Your question:")):
        return {"kind": "ask", "message": question}
    if choice == "r":
        with suppress(ValueError):
            hint = " (a list, with one for each call)" if calls > 1 else ""
            given = json.loads(_ask(f"The new arguments, as JSON{hint}:"))
            per_call = given if isinstance(given, list) else [given]
            if len(per_call) == calls and all(isinstance(arguments, dict) for arguments in per_call):
                return {"kind": "replace", "arguments": per_call}
    return None
