"""What an endpoint accepts, learned from the requests that it rejects.

Endpoints differ by model and change by the month, so a table of models would always be out of date.
"""

import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ope.errors import InputError, shown
from stepin.llm.replies import REASONING_FIELD

Body = dict[str, Any]

_TOO_LONG = re.compile(
    r"context[ _-]?(length|size|window|limit)|max(imum)?[ _](model|prompt|seq\w*)[ _]len|too many (input )?tokens"
    r"|(prompt|input|request|messages?|string)\b.{0,40}too[ _](long|large)|above_max_length"
    r"|(input|prompt)[ _](tokens?|length)\b.{0,60}(exceed|must be)|reduce the length|exceed.{0,30}token limit",
    re.IGNORECASE,
)


class Rejection(InputError):
    """An endpoint's error response."""

    def __init__(self, status: int, body: object) -> None:
        super().__init__(status, body)
        self.status, self.reason = status, " ".join(_words(body))

    def __str__(self) -> str:
        return f"The endpoint rejected the request with status {self.status}: {shown(self.reason, 500)}"

    @property
    def is_too_long(self) -> bool:
        """Whether it says that the prompt exceeds the context window."""
        return self.status == 413 or bool(_TOO_LONG.search(self.reason))

    @property
    def is_about_the_request(self) -> bool:
        """Whether sending the same request again cannot help."""
        if self.status == 500:  # Local servers report the errors of a chat template or a grammar this way.
            return self.is_too_long or any(re.search(change.sign, self.reason) for change in _CHANGES)
        return self.status in (400, 413, 422)


def _words(body: object) -> Iterator[str]:
    """Yield the text in an error's body, except any copy of the request, which names every parameter."""
    if isinstance(body, dict):
        body = [value for name, value in body.items() if name not in ("input", "body", "request")]
    if isinstance(body, list):
        for each in body:
            yield from _words(each)
    elif isinstance(body, str):
        yield body


def _without(name: str) -> Callable[[Body], Body]:
    return lambda body: {key: value for key, value in body.items() if key != name}


def _rename_max_tokens(body: Body) -> Body:
    return {"max_completion_tokens" if key == "max_tokens" else key: value for key, value in body.items()}


def _merge_system_message(body: Body) -> Body:
    first, *rest = body["messages"]
    if first["role"] != "system":
        return body
    merged = {"role": "user", "content": f"{first['content']}\n\n{rest[0]['content']}"}
    return body | {"messages": [merged, *rest[1:]]}


def _drop_reasoning(body: Body) -> Body:
    kept = [{key: each[key] for key in each if not REASONING_FIELD.search(key)} for each in body["messages"]]
    return body | {"messages": kept}


@dataclass(frozen=True)
class _Change:
    """A change to a request, and the pattern in a rejection that calls for it."""

    sign: str
    apply: Callable[[Body], Body]
    description: str


_NO_SCHEMA = _Change(
    r"(?i)response.?(format|schema|mime)|json.?(schema|mode)|structured.?output|guided|grammar",
    _without("response_format"),
    "without response_format",
)
_CHANGES = (
    _NO_SCHEMA,
    _Change(r"(?i)temperature", _without("temperature"), "without temperature"),
    # A limit on spending is never dropped.
    _Change(r"(?i)max_(completion_)?tokens", _rename_max_tokens, "with max_completion_tokens for max_tokens"),
    _Change(
        r"(?i)(system|developer)\W{1,3}(role|message|prompt|instruction)|\brole.{0,60}\bsystem|roles must alternate"
        r"|messages\W{1,2}0\W{1,2}role",
        _merge_system_message,
        "with their instructions in the user's message",
    ),
    _Change(r"(?i)\b(reasoning|thinking)(_\w+|['\"`])", _drop_reasoning, "without the model's earlier reasoning"),
)


class Dialect:
    """The changes that one model's requests need.

    Threads share it without a lock, which a fork could copy while it is held. Each request works on its own list of
    changes, and adds them here only once they have succeeded. So a misread rejection affects no later request.
    """

    def __init__(self, model: str) -> None:
        self._model = model
        self._learned: dict[str, object] = {}  # by description
        self._prompt_limits: list[int] = []

    def send(self, post: Callable[[Body], Any], body: Body) -> Any:
        """Return the response to a request, which is changed and posted again for as long as that may help."""
        for change in _CHANGES:
            if change.description in self._learned:
                body = change.apply(body)
        tried: list[_Change] = []
        while True:
            try:
                response = post(body)
                break
            except Rejection as rejection:
                if (remedy := _remedy(rejection, body)) is None:
                    raise
                body = remedy.apply(body)
                tried.append(remedy)
        for change in tried:
            self._learn(change.description)
        return response

    def prompt_limit(self, at_most: int) -> int:
        """Return the characters that a prompt may have."""
        return min([at_most, *self._prompt_limits])

    def limit_prompts(self, characters: int) -> None:
        """Remember a smaller size at which a prompt fitted the context window."""
        self._prompt_limits.append(characters)
        self._learn(f"with prompts cut to {characters:,} characters")

    def _learn(self, description: str) -> None:
        token = object()
        if self._learned.setdefault(description, token) is token:  # Exactly one thread gets its own token back.
            logging.getLogger("stepin").warning(
                "The endpoint rejected a request to %s, so requests are now sent %s.", shown(self._model), description
            )


def _remedy(rejection: Rejection, body: Body) -> _Change | None:
    """Return the change to try next. Each one removes what it applies to, so they run out."""
    if rejection.is_too_long:  # Such a message often names max_tokens too.
        return None
    possible = [change for change in _CHANGES if change.apply(body) != body]
    named = {found.start(): change for change in possible if (found := re.search(change.sign, rejection.reason))}
    if named:
        return named[min(named)]
    # Some endpoints do not say what they object to. The schema is the one thing that the user did not ask for.
    return _NO_SCHEMA if _NO_SCHEMA in possible else None
