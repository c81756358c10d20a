"""Remembering the replies of models that may be asked side by side.

Each reply's key is its `place`: JSON data that tells the askers apart, and that a replay repeats. The prompt would not
do, because it may hold the time or a sandbox's path.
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
    return episode.remember(lambda: ask()._asdict(), itemgetter("costs"), key=_digest(place))["value"]


async def aremembered(episode: Episode, place: Any, ask: Callable[[], Awaitable[Reply]]) -> Any:
    """Do the same as `remembered`, for an async model."""

    async def make() -> dict[str, Any]:
        return (await ask())._asdict()

    return (await episode.remember(make, itemgetter("costs"), key=_digest(place)))["value"]


def _digest(place: Any) -> str:
    return hashlib.sha256(json.dumps(place).encode()).hexdigest()[:16]
