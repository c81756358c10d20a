"""Remembering the replies of models that may be asked side by side.

`Episode.remember` gives values back in the order in which they were asked for, and in a replay, parallel sub-agents may
ask in another. So each reply is stored with its `place`: JSON data that tells the askers apart, and that a replay
repeats. The prompt would not do, because it may hold the time or a sandbox's path.
"""

import hashlib
import json
from collections.abc import Awaitable, Callable
from operator import itemgetter
from typing import Any, NamedTuple

from stepin.live.episode import Episode


class Reply(NamedTuple):
    """A model's reply as JSON data, and what it cost."""

    value: Any
    costs: dict[str, float]


def remembered(episode: Episode, place: Any, ask: Callable[[], Reply]) -> Any:
    """Return the value of the reply that is stored for this place, or else of a new one."""
    digest, unclaimed = _digest(place), _unclaimed(episode)
    while (entry := _claim(unclaimed, digest)) is None:
        unclaimed.append(episode.remember(lambda: {"place": digest, **ask()._asdict()}, itemgetter("costs")))
    return entry["value"]


async def aremembered(episode: Episode, place: Any, ask: Callable[[], Awaitable[Reply]]) -> Any:
    """Do the same as `remembered`, for an async model."""

    async def make() -> dict[str, Any]:
        return {"place": digest, **(await ask())._asdict()}

    digest, unclaimed = _digest(place), _unclaimed(episode)
    while (entry := _claim(unclaimed, digest)) is None:
        unclaimed.append(await episode.remember(make, itemgetter("costs")))
    return entry["value"]


def _unclaimed(episode: Episode) -> list[Any]:
    """Return the episode's list of the replies that were replayed before their askers came for them."""
    entries: list[Any] = vars(episode).setdefault("_unclaimed_replies", [])
    return entries


def _digest(place: Any) -> str:
    return hashlib.sha256(json.dumps(place).encode()).hexdigest()[:16]


def _claim(unclaimed: list[Any], digest: str) -> Any:
    for entry in list(unclaimed):
        if isinstance(entry, dict) and entry.get("place") == digest:
            unclaimed.remove(entry)
            return entry
    return None
