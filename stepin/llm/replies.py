"""Reading a chat completion: its costs, and its answer apart from any thinking."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ope.errors import InputError, shown

REASONING_FIELD = re.compile(r"reasoning|thinking|thought|extra_content")  # in the name of a message's field

# A list of the good values of finish_reason would be shorter, but servers invent those too.
_UNFINISHED = re.compile(r"length|max_|limit|exceed|filter|safety|recitation|refus|error|abort|cancel|insufficient")
_TAG = r"(?:\w{1,20}:)?(?:think|thinking|thoughts?|reasoning|analysis|scratchpad)"
_THINKING_MARKS = re.compile(
    r'[:\[,]\s*+"(?:[^"\\\n]|\\.)*+"(?=\s*+[,}\]])'  # A JSON string is skipped, since a verdict may mention a tag.
    rf"|<(?P<open_tag>{_TAG})(?:\s[^<>]{{0,80}})?>|</(?P<close_tag>{_TAG})\s*+>"
    r"|[\[◁](?P<open_bracket>think)[\]▷]|[\[◁]/(?P<close_bracket>think)[\]▷]"
    r"|<\|(?P<open_channel>channel)(?:\|>analysis|>thought)"  # as gpt-oss and Gemma write it
    r"|<\|?(?P<close_channel>channel)\|>(?:final<\|message\|>|(?<=<channel\|>))",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Reply:
    """A model's reply.

    Attributes:
        text: Its answer without any thinking. It is empty if there is a `fault`.
        fault: Why the reply holds no finished answer, or None.
        calls: Its tool calls, in the API's own form.
        message: The reply as it is sent back in a conversation's later requests.
        costs: Its tokens, and their price if that is known.
    """

    text: str
    fault: str | None
    calls: list[dict[str, Any]]
    message: dict[str, Any]
    costs: dict[str, float]


def read_costs(response: Any, prices: tuple[float, float] | None) -> dict[str, float]:
    """Return a response's tokens and their price, from whichever counts it has."""
    usage = response.get("usage") if isinstance(response, dict) else None
    if not isinstance(usage, dict):
        return {}
    read = _count(usage, "prompt_tokens", "input_tokens")
    # Some endpoints count thinking in the total alone, and bill it as output.
    written = max(_count(usage, "completion_tokens", "output_tokens"), _count(usage, "total_tokens") - read)
    money = {"money": (prices[0] * read + prices[1] * written) / 1e6} if prices else {}
    return {"tokens": read + written, **money}


def _count(usage: dict[str, Any], *names: str) -> float:
    for name in names:
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            if 0 < (count := float(usage[name])) < math.inf:
                return count
    return 0.0


def read_reply(response: Any, costs: dict[str, float]) -> Reply:
    """Return the first choice of a response."""
    match response:
        case {"choices": [{"message": dict(message)} as choice, *_]}:
            pass
        case _:
            raise InputError(f"The endpoint's response has no message: {shown(response, 300)}")
    content = message.get("content") or ""
    chunks = content if isinstance(content, list) else [content]
    text = _without_thinking("".join(map(_chunk_text, chunks)))
    finish = str(choice.get("finish_reason")).lower()
    fault = None
    if message.get("refusal") or any(isinstance(each, dict) and each.get("type") == "refusal" for each in chunks):
        fault = "The model refused to answer."
    elif _UNFINISHED.search(finish):
        advice = " Raise max_tokens, or the server's context window." if finish == "length" else ""
        fault = f"The model's reply was cut off, with finish_reason {shown(finish)}.{advice}"
    elif text is None:
        fault = "The model's reply ended within its thinking."
    calls = [each for each in message.get("tool_calls") or () if isinstance(each, dict)]
    reasoning = {name: value for name, value in message.items() if REASONING_FIELD.search(name) and value is not None}
    echo = {"role": "assistant", "content": content, **reasoning, **({"tool_calls": calls} if calls else {})}
    return Reply("" if fault else text or "", fault, calls, echo, costs)


def _chunk_text(chunk: object) -> str:
    """Return the answer's text in one chunk of content. A chunk of thinking has none."""
    if isinstance(chunk, dict) and chunk.get("type", "text") in ("text", "output_text") and not chunk.get("thought"):
        chunk = chunk.get("text")
    return chunk if isinstance(chunk, str) else ""


def _without_thinking(text: str) -> str | None:
    """Return the text outside thinking tags, or None if one is never closed."""
    kept: list[str] = []
    start, opened = 0, None
    for mark in _THINKING_MARKS.finditer(text):
        if mark.lastgroup is None:
            continue
        name, closes = mark[mark.lastgroup].lower(), mark.lastgroup.startswith("close")
        if not closes and opened is None:
            kept.append(text[start : mark.start()])
            opened = name
        elif closes and opened == name:
            start, opened = mark.end(), None
        elif closes and opened is None:  # The chat template opened the thinking, so all of the text so far is in it.
            start, kept = mark.end(), []
    return None if opened else "".join([*kept, text[start:]])
