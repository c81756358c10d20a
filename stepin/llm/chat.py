"""A client for one model at an OpenAI-compatible endpoint."""

import re
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ope.errors import InputError, needing, shown
from stepin.live.calls import Request
from stepin.live.meter import METER
from stepin.llm.answers import Form
from stepin.llm.dialect import Dialect, Rejection
from stepin.llm.prompts import Prompt
from stepin.llm.replies import Reply, read_costs, read_reply

if TYPE_CHECKING:
    from stepin.llm.endpoint import Endpoint

_MAX_PROMPT_CHARS = 120_000  # about 30,000 tokens of English


@dataclass(frozen=True)
class ChatModel:
    """A language model behind an OpenAI-compatible endpoint.

    If the endpoint rejects a parameter, as reasoning models do `temperature`, the request is sent again without it or
    under its other name. The object remembers the change, and logs it once. It can be shared by threads, pickled, and
    used after a fork.

    Attributes:
        url: The endpoint's address, up to but not including /chat/completions.
        model: The model's name at that endpoint.
        api_key: The key to send. No key or other header is ever taken from the environment.
        temperature: The sampling temperature. None leaves it to the endpoint.
        max_tokens: The most tokens in an answer. None leaves it to the endpoint.
        retries: How many times to retry, with backoff, after a dropped connection, a rate limit or a server error.
        timeout: The seconds to wait for each request. A review's own timeout also bounds requests and retries.
        prices: The price of a million input tokens and of a million output tokens, for the column `cost_money`.
        max_prompt_chars: The most characters in the prompt of a reviewer or a trigger. The history and the context
            are cut to fit. The proposed calls never are: if they do not fit, the review fails.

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
    max_prompt_chars: int = _MAX_PROMPT_CHARS

    def __post_init__(self) -> None:
        if not re.match(r"https?://", self.url):
            raise InputError(f"The endpoint {shown(self.url)} is not a URL such as http://127.0.0.1:8080/v1.")
        if not isinstance(self.max_prompt_chars, int) or self.max_prompt_chars < 1000:
            raise InputError(f"max_prompt_chars is {shown(self.max_prompt_chars)}. Give an integer of 1000 or more.")
        # Made now, to report a missing extra before the first review, and so that no two threads each make one.
        _ = self._endpoint, self._dialect

    @property
    def config(self) -> dict[str, Any]:
        """The settings that affect its answers, for `Trial(config=...)`. They leave out `url`, which does not."""
        # The default budget is left out, so that a trial that does not set one keeps its phase.
        budget = {} if self.max_prompt_chars == _MAX_PROMPT_CHARS else {"max_prompt_chars": self.max_prompt_chars}
        return {"model": self.model, "temperature": self.temperature, "max_tokens": self.max_tokens, **budget}

    @cached_property
    def _endpoint(self) -> "Endpoint":
        with needing("llm"):
            from stepin.llm.endpoint import Endpoint

        return Endpoint(self.url, self.api_key, self.retries, self.timeout)

    @cached_property
    def _dialect(self) -> Dialect:
        return Dialect(self.model)

    def _reply(self, messages: list[Any], **parameters: Any) -> Reply:
        """Send a conversation and return the model's reply. Its costs are charged to the running review, if any."""
        body = {"model": self.model, "temperature": self.temperature, "max_tokens": self.max_tokens, **parameters}
        body = {name: value for name, value in body.items() if value is not None} | {"messages": messages}
        response = self._dialect.send(self._endpoint.post, body)
        costs = read_costs(response, self.prices)
        if (meter := METER.get()) is not None:
            meter.charge(costs)  # before the reply is read, since an unusable one is billed too
        return read_reply(response, costs)

    def _ask_about(self, instructions: str, request: Request, form: Form) -> tuple[dict[str, Any], Reply]:
        """Return the model's answer about a request, and the reply that it is in. Raise if that is unfinished."""
        reply, material = self._reply_within_budget(f"{instructions}\n{form.note}".rstrip(), Prompt(request), form)
        if reply.fault:
            raise InputError(reply.fault)
        return form.read(reply.text, material), reply

    def _reply_within_budget(self, instructions: str, prompt: Prompt, form: Form) -> tuple[Reply, str]:
        """Return the reply and the request as it was sent, halving the budget until it fits the context window."""
        if (needed := len(instructions) + prompt.smallest) > self.max_prompt_chars:
            raise InputError(
                f"The proposed calls need a prompt of {needed:,} characters, and are not reviewed in part. "
                f"Raise max_prompt_chars, which is {self.max_prompt_chars:,}."
            )
        limit = first_limit = self._dialect.prompt_limit(self.max_prompt_chars)
        while True:
            material = prompt.write(limit - len(instructions))
            messages = [{"role": "system", "content": instructions}, {"role": "user", "content": material}]
            try:
                reply = self._reply(messages, response_format=form.response_format)
                break
            except Rejection as rejection:
                if not rejection.is_too_long or len(material) <= prompt.smallest:
                    raise
            while limit >= len(instructions) + len(material):
                limit //= 2
        if limit < first_limit:
            self._dialect.limit_prompts(limit)
        return reply, material
