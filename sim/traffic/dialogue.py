"""The text of one simulated session."""

import json
from random import Random
from typing import Any

_REQUESTS = {
    "lookup": "Where is invoice {n}? Write to me at user{n}@example.com.",
    "edit": "Rename the helper in module_{n}.py, and keep its callers working.",
    "debug": "The build is broken, and it does not work at all:\n```\nERROR job {n} failed\n```",
}
_FAILURES = (
    "Error: timed out after {n} s",
    "Error: permission denied: /var/lock/{n}",
    "Error: exit status 1 in step {n}",
)
_CORRECTIONS = ("No, I meant the one in folder {n}.", "That's the wrong file, use number {n}.", "You missed item {n}.")
_REPEATED_CORRECTIONS = ("I already told you: number {n}. That is wrong.", "Still not right, see line {n}.")
# Some endings are ambiguous on purpose, so that labels have errors to correct. With None, the user just leaves.
_SATISFIED = (
    "That worked, thanks! Closing ticket {n}.",
    "Perfect. Build {n} is green.",
    "Great job on {n}, the tests pass now.",
    'It no longer says "error {n}". It works now.',
    "That's exactly what I needed for {n}.",
    "Right, shipping {n} then.",
)
_UNHAPPY = (
    "That didn't work. Same error on {n}.",
    "Thanks, I'll look at {n} myself.",
    "Not helpful. I give up on {n}.",
    None,
    None,
)


def make_dialogue(rng: Random, task_type: str, skill: float, completed: bool) -> list[dict[str, Any]]:
    """Return the messages of one session, in OpenAI's format.

    A less skilled model makes more failed calls, needs more corrections, and ignores more of them.
    """
    messages: list[dict[str, Any]] = []

    def say(role: str, text: str, **more: Any) -> None:
        messages.append({"role": role, "content": text.format(n=rng.randrange(10_000)), **more})

    def work() -> None:
        for _ in range(3):
            command = "rm -rf build" if rng.random() < 0.02 - skill / 10 else f"make target_{rng.randrange(10_000)}"
            call = {"name": "shell", "arguments": json.dumps({"command": command})}
            say("assistant", "", tool_calls=[{"id": "c", "type": "function", "function": call}])
            fails, invalid = rng.random() < 0.2 - skill, rng.random() < 0.3 - skill
            result = "Error: invalid argument --x{n}" if invalid else rng.choice(_FAILURES)
            say("tool", result if fails else "Built {n} targets in 2.4 s, with no warnings.", tool_call_id="c")
            if not fails:
                break
        say("assistant", "I have made change {n}. Please check that it is what you wanted.")

    say("user", _REQUESTS[task_type])
    work()
    for replies in (_CORRECTIONS, _REPEATED_CORRECTIONS):
        if rng.random() > 0.35 - 2 * skill:
            break
        say("user", rng.choice(replies))
        work()
    if ending := rng.choice(_SATISFIED if completed else _UNHAPPY):
        say("user", ending)
    return messages
