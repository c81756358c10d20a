"""Remembering the replies of tau2's agent and user, so that a branch can replay them."""

from collections import Counter
from typing import Any

from ope.errors import InputError
from stepin.adapters.tau2_models import MESSAGES, unpacked
from stepin.live.episode import Episode

_REMEMBERED = {"content", "tool_calls", "usage", "cost", "raw_data"}  # and so no timestamp


class UnusableReply(Exception):
    """The agent or the user has sent neither text nor a call, and so cannot go on."""


class RememberedRole:
    """What the orchestrator gets in place of an agent or a user.

    A replay does not call the speaker, whose state therefore falls behind. Before its first fresh reply, the state is
    built again by `get_init_state(message_history)`, which is how tau2 itself resumes a conversation.

    Attributes:
        seen: The messages that the speaker has been given or has sent, oldest first.
    """

    def __init__(self, speaker: Any, role: str, episode: Episode, spent: Counter[str]) -> None:
        self._speaker, self._role, self._episode, self._spent = speaker, role, episode, spent
        self._is_behind = False
        self.seen: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._speaker, name)

    def get_init_state(self, message_history: list[Any] | None = None) -> Any:
        self.seen = list(message_history or ())
        return self._speaker.get_init_state(message_history=message_history)

    def generate_next_message(self, message: Any, state: Any) -> tuple[Any, Any]:
        if self._episode.replays and not getattr(self._speaker, "remembers", False):
            reply, state = self._remembered(message, state)
        else:
            reply, state = self._speaker.generate_next_message(message, state)
        self.seen += [*unpacked(message), reply]
        self._spent.update(_costs({"usage": reply.usage, "cost": reply.cost}))
        if not (reply.has_text_content() or reply.is_tool_call()):
            raise UnusableReply(self._role)
        return reply, state

    def _remembered(self, message: Any, state: Any) -> tuple[Any, Any]:
        def make() -> Any:
            current = self._speaker.get_init_state(message_history=list(self.seen)) if self._is_behind else state
            before = _attributes(self._speaker)
            reply, current = self._speaker.generate_next_message(message, current)
            self._check_resumable(before, current, [*self.seen, *unpacked(message), reply])
            fresh.append((reply, current))
            return reply.model_dump(mode="json", include=_REMEMBERED)

        fresh: list[tuple[Any, Any]] = []
        stored = self._episode.remember(make, costs=_costs)
        self._is_behind = not fresh
        return fresh[0] if fresh else (MESSAGES[self._role](role=self._role, **stored), state)

    def _check_resumable(self, before: dict[str, str], state: Any, history: list[Any]) -> None:
        """Refuse a speaker that would forget something at a fork, since that would be taken for a review's effect."""
        lost = [name for name, value in _attributes(self._speaker).items() if value != before.get(name)]
        if not lost and _comparable(state) != _comparable(self._speaker.get_init_state(message_history=history)):
            lost = ["its state"]
        if lost:
            raise InputError(
                f"{type(self._speaker).__name__} keeps something in {lost[0]} that get_init_state(message_history) "
                "does not restore, so a branch cannot resume it. Give it `remembers = True`, and pass its model's "
                "replies through episode.remember; or run a trial instead."
            )


def _attributes(speaker: Any) -> dict[str, str]:
    """Return the plain data that an object holds. A client or a random generator is expected to change."""
    plain = (int, float, str, list, dict, set, tuple)
    return {name: repr(value) for name, value in getattr(speaker, "__dict__", {}).items() if isinstance(value, plain)}


def _comparable(state: Any) -> Any:
    return getattr(state, "__dict__", state)  # Its class may not define equality.


def _costs(message: dict[str, Any]) -> dict[str, float]:
    usage = message["usage"] or {}
    tokens = usage.get("total_tokens") or (usage.get("prompt_tokens") or 0) + (usage.get("completion_tokens") or 0)
    return ({"tokens": tokens} if usage else {}) | ({} if message["cost"] is None else {"money": message["cost"]})
