"""A client for one model at an OpenAI-compatible endpoint."""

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

_MAX_BRACES = 50  # Only this many of a reply's last opening braces are tried as the start of a JSON object.


@dataclass(frozen=True)
class Reply:
    """A model's answer, with its tool calls in the API's own form."""

    text: str
    calls: list[dict[str, Any]]
    costs: dict[str, float]


@dataclass(frozen=True)
class ChatModel:
    """A language model behind an OpenAI-compatible endpoint.

    Attributes:
        url: The endpoint's address, up to but not including /chat/completions.
        model: The model's name at that endpoint.
        api_key: The key to send. If it is None, no real key is sent, not even one from the environment.
        temperature: The sampling temperature. None leaves it to the endpoint.
        max_tokens: The most tokens in an answer. None leaves it to the endpoint.
        retries: How many times to retry, with backoff, after a dropped connection, a rate limit or a server error.
        timeout: The seconds to wait for each request.
        prices: The price of a million input tokens and of a million output tokens, for the column `cost_money`.

    Examples:
        >>> from stepin.llm import ChatModel
        >>> ChatModel("http://127.0.0.1:8080/v1", "small", prices=(0.1, 0.4)).config
        {'model': 'small', 'temperature': 0.0, 'max_tokens': None}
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
        self._client  # noqa: B018  (this reports a missing extra now, and not at the first review)

    @property
    def config(self) -> dict[str, Any]:
        """The settings that affect its answers, for `Trial(config=...)`. They leave out `url`, which does not."""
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
        """Send a conversation and return the model's answer, with its tokens and any price as costs."""
        given: Any = {name: value for name, value in (self.config | {"tools": tools}).items() if value is not None}
        response = self._client.chat.completions.create(messages=messages, **given)
        message = response.choices[0].message
        costs = {}
        if (usage := response.usage) is not None:
            costs["tokens"] = float(usage.prompt_tokens + usage.completion_tokens)
            if self.prices:
                costs["money"] = (self.prices[0] * usage.prompt_tokens + self.prices[1] * usage.completion_tokens) / 1e6
        return Reply(message.content or "", [call.to_dict(warnings=False) for call in message.tool_calls or ()], costs)

    def _ask_about(self, instructions: str, request: Request) -> Reply:
        """Return the model's answer about a request, which is sent as JSON and apart from the instructions."""
        data = json.dumps(asdict(request))
        return self._reply([{"role": "system", "content": instructions}, {"role": "user", "content": data}])


def last_json_object(text: str, key: str) -> dict[str, Any] | None:
    """Return the last JSON object in the text that has this key. Models add prose, code fences and corrections."""
    found, end = None, 0
    for start in [match.start() for match in re.finditer(r"\{", text)][-_MAX_BRACES:]:
        if start >= end:
            with suppress(ValueError, RecursionError):
                value, end = json.JSONDecoder().raw_decode(text, start)
                found = value if key in value else found
    return found
