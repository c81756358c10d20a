"""One model at one endpoint."""

import json
import re
from contextlib import suppress
from dataclasses import KW_ONLY, asdict, dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ope.errors import InputError, needing, shown
from stepin.live.calls import Request

if TYPE_CHECKING:
    import openai

_MOST_STARTS = 50


@dataclass(frozen=True)
class Reply:
    text: str
    calls: list[dict[str, Any]]  # as the API gives them
    costs: dict[str, float]


@dataclass(frozen=True)
class ChatModel:
    """`url` ends before /chat/completions. `prices` are per million tokens, in and out.

    No key is sent unless one is given. Dropped connections, rate limits and server errors are retried, with backoff.
    """

    url: str
    model: str
    _: KW_ONLY
    api_key: str | None = field(default=None, repr=False)
    temperature: float | None = 0.0
    max_tokens: int | None = None
    retries: int = 3
    timeout: float = 60.0
    prices: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if not re.match(r"https?://", self.url):
            raise InputError(f"The endpoint {shown(self.url)} is not a URL such as http://127.0.0.1:8080/v1.")
        self._client  # noqa: B018  (a missing extra should show now)

    @property
    def config(self) -> dict[str, Any]:
        """What decides its answers. The address is left out, since one model may be served from many."""
        return {"model": self.model, "temperature": self.temperature, "max_tokens": self.max_tokens}

    @cached_property
    def _client(self) -> "openai.OpenAI":
        with needing("llm"):
            import openai

        # With no key of its own, the library would send OPENAI_API_KEY to whatever endpoint this is.
        return openai.OpenAI(
            base_url=self.url, api_key=self.api_key or "none", max_retries=self.retries, timeout=self.timeout
        )

    def _reply(self, messages: list[Any], tools: list[Any] | None = None) -> Reply:
        given: dict[str, Any] = {
            name: value for name, value in (self.config | {"tools": tools}).items() if value is not None
        }
        response = self._client.chat.completions.create(messages=messages, **given)
        message, costs = response.choices[0].message, {}
        if (usage := response.usage) is not None:
            costs["tokens"] = float(usage.prompt_tokens + usage.completion_tokens)
            if self.prices:
                costs["money"] = (self.prices[0] * usage.prompt_tokens + self.prices[1] * usage.completion_tokens) / 1e6
        return Reply(message.content or "", [call.to_dict(warnings=False) for call in message.tool_calls or ()], costs)

    def _about(self, instructions: str, request: Request) -> Reply:
        """The request goes as data, apart from the instructions."""
        return self._reply(
            [{"role": "system", "content": instructions}, {"role": "user", "content": json.dumps(asdict(request))}]
        )


def object_in(text: str, key: str) -> dict[str, Any] | None:
    """The last JSON object with this key. Models put prose, code fences and second thoughts around them."""
    found, end = None, 0
    for start in [match.start() for match in re.finditer(r"\{", text)][-_MOST_STARTS:]:
        if start >= end:
            with suppress(ValueError, RecursionError):
                value, end = json.JSONDecoder().raw_decode(text, start)
                found = value if key in value else found
    return found
