"""The errors of a replay that does not repeat its first run, and the check of a tool's result."""

import json
from typing import Any

from ope.errors import shown
from ope.log.live.requests import load_calls

_NOT_REMEMBERED = (
    "The likely cause is something random that is not remembered, such as a model's reply, the time or a new id, or a "
    "sandbox that is not fresh. Pass each such value through episode.remember."
)


class Diverged(Exception):
    """A replay did not repeat the run that it was made from."""

    @classmethod
    def at(cls, step: int, first_run: str, replay: str) -> "Diverged":
        return cls(f"At step {step}, the first run {first_run}, but the replay {replay}. {_NOT_REMEMBERED}")


def proposed(calls: str) -> str:
    """Describe stored calls, for `Diverged.at`."""
    return f"proposed {_calls_text(calls)}"


def check_result(new: dict[str, Any], old: dict[str, Any], calls: str) -> None:
    """Raise `Diverged` if the events of two results differ."""
    texts = [
        json.dumps({"error": each["result"]} if each["error"] else each["result"], ensure_ascii=False, sort_keys=True)
        for each in (new, old)
    ]
    if texts[0] != texts[1]:
        same = next((k for k, (a, b) in enumerate(zip(*texts, strict=False)) if a != b), min(map(len, texts)))
        now, then = (shown(text[max(same - 30, 0) :], 100) for text in texts)
        raise Diverged(
            f"At step {new['step']}, {_calls_text(calls)} gave {now} in the replay, and {then} in the first run. The "
            "likely cause is a sandbox that is not fresh, or a tool that reads the time, the network or a random "
            "number. Remember what it reads, or if the difference is harmless, pass check_results=False."
        )


def _calls_text(text: str) -> str:
    return shown("; ".join(f"{call.tool}({json.dumps(call.arguments)})" for call in load_calls(text)), 200)
