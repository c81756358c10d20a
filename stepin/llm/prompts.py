"""Writing a request as JSON of a limited size. Every size here is a number of characters of JSON."""

import json
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from stepin.live.calls import Request

_SMALLEST = 60  # the least room for a value, which holds the mark of a cut
_ITEM = 2000  # A list drops whole items before it cuts those that it keeps below this size.
_OPENING = 2  # A list in the context is often a conversation, which opens with the instructions and the user's request.
_DEPTH = 6  # Values nested deeper are cut as text.


class Prompt:
    """A request that can be written at any size that holds its proposed calls, which are never cut.

    Attributes:
        smallest: The size of the calls, with only marks in place of everything else.
    """

    def __init__(self, request: Request) -> None:
        self._parts = json.loads(_dump(request))
        self._calls = self._parts.pop("calls")
        self._frame = _size(dict.fromkeys(self._parts, 0) | {"calls": self._calls}) - len(self._parts)
        self.smallest = self._frame + sum(min(_size(part), _SMALLEST) for part in self._parts.values())

    def write(self, size: int) -> str:
        """Return the request in at most this size, or `smallest` if that is more."""
        room = max(size, self.smallest) - self._frame
        shares = _shares([_size(part) for part in self._parts.values()], room)
        parts = {
            name: _fit(part, share, opening=0 if name == "history" else _OPENING)
            for (name, part), share in zip(self._parts.items(), shares, strict=True)
        }
        # The calls go last, because a server that cuts a prompt without saying so keeps its end.
        return _dump(parts | {"calls": self._calls})


def _dump(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=_plain)
    return text.encode(errors="backslashreplace").decode()  # Half of an emoji can only be sent as an escape.


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return dict(value) if isinstance(value, Mapping) else str(value)


def _size(value: Any) -> int:
    return len(_dump(value))


def _shares(sizes: list[int], room: int) -> list[int]:
    """Divide the room equally, passing what a small value does not need on to the larger ones."""
    shares = [0] * len(sizes)
    for done, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        shares[index] = min(sizes[index], room // (len(sizes) - done))
        room -= shares[index]
    return shares


def _fit(value: Any, room: int, depth: int = 0, opening: int = _OPENING) -> Any:
    """Return the value cut to fit the room, keeping its structure where there is room for that."""
    if _size(value) <= room:
        return value
    if isinstance(value, dict) and depth < _DEPTH:
        sizes = [_size(each) for each in value.values()]
        free = room - (_size(value) - sum(sizes))
        if free >= sum(min(size, _SMALLEST) for size in sizes):
            pairs = zip(value.items(), _shares(sizes, free), strict=True)
            return {name: _fit(each, share, depth + 1) for (name, each), share in pairs}
    if isinstance(value, list) and depth < _DEPTH and room >= 3 * _SMALLEST:
        return _fit_list(value, room, depth, opening)
    return _fit_text(value if isinstance(value, str) else _dump(value), room)


def _fit_list(items: list[Any], room: int, depth: int, opening: int) -> list[Any]:
    """Keep the last item, the `opening` first ones, and then as many of the latest as fit."""
    room -= _SMALLEST  # for the brackets and the mark
    last = len(items) - 1
    opening = min(opening, last)
    sizes: dict[int, int] = {}
    free, least = room, min(_ITEM, max(room // 4, _SMALLEST))
    for index in [last, *range(opening), *reversed(range(opening, last))]:
        size = _size(items[index])
        free -= min(size, least) + len(", ")
        if free < 0:
            break
        sizes[index] = size
    kept = sorted(sizes)
    shares = _shares([sizes[index] for index in kept], room - len(", ") * len(kept))
    fitted = [_fit(items[index], share, depth + 1) for index, share in zip(kept, shares, strict=True)]
    if dropped := len(items) - len(kept):
        fitted.insert(sum(index < opening for index in kept), f"[... {dropped} items cut ...]")
    return fitted


def _fit_text(text: str, room: int) -> str:
    """Keep the start and the end of the text, around a mark."""
    keep = min(room, len(text)) // 2
    while True:
        cut = f"{text[:keep]}[... {len(text) - 2 * keep} characters cut ...]{text[len(text) - keep :]}"
        if keep == 0 or (size := _size(cut)) <= room:
            return cut
        keep = keep * room // size  # Escapes make a text's JSON longer than the text.
