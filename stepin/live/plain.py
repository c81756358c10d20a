"""Turning any value into JSON data of a bounded size. Images and other binary data become short descriptions."""

import dataclasses
import hashlib
import math
import re
from collections.abc import Mapping
from typing import Any

from ope.errors import InputError

MAX_DEPTH = 50
CUT = "..."  # marks where something was left out
_MAX_BINARY = 4096  # Bytes, or characters of base64, beyond which only a description is kept.
_BASE64 = re.compile(r"(?:data:[^,]{0,200};base64,)?[A-Za-z0-9+/_-]++={0,2}")


def whole(value: Any, limit: float = math.inf, what: str = "A value", describe_base64: bool = False) -> Any:
    """Return all of the value as JSON data. Raises `InputError` as soon as it is found to pass `limit` characters."""
    if value is None or (type(value) is str and len(value) <= min(limit, _MAX_BINARY)):
        return value
    converter = _Converter(limit, describe_base64)
    data = converter.convert(value)
    if converter.too_deep:
        raise InputError(f"{what} is nested over {MAX_DEPTH} deep, or contains itself.")
    if converter.room < 0:
        raise InputError(f"{what} is over the limit of {limit:,} characters. Shorten it.")
    return data


def beginning(value: Any, limit: int) -> tuple[Any, bool]:
    """Return about the first `limit` characters of the value as JSON data, and whether there were more.

    This is for what a trial only observes, such as results. They must never make the agent fail.
    """
    converter = _Converter(limit, describe_base64=True)
    try:
        return converter.convert(value), converter.room < 0
    except Exception:  # The value's own methods may raise anything.
        return f"<{type(value).__name__}>", False


class _Converter:
    """Converts one value, and stops when it has used up its `room`."""

    def __init__(self, room: float, describe_base64: bool) -> None:
        self.room, self.too_deep = room, False
        self._describe_base64 = describe_base64

    def convert(self, value: Any, depth: int = 0) -> Any:
        if isinstance(value, str):
            return self._text(value)
        self.room -= 1
        if isinstance(value, int) and value.bit_length() > _MAX_BINARY:  # Python refuses to print it in decimal.
            return self._text(hex(value))
        if value is None or isinstance(value, (int, float)):
            return value
        if depth == MAX_DEPTH:
            self.too_deep, self.room = True, -1  # Going on could take exponential time in a value that has cycles.
            return CUT
        if isinstance(value, (dict, Mapping)):
            fields = {}
            for name, inner in value.items():
                if self.room < 0:
                    break
                text = self._text(str(name))
                fields[text] = self.convert(inner, depth + 1)
            return fields
        if isinstance(value, (list, tuple)):
            items = []
            for inner in value:
                if self.room < 0:
                    break
                items.append(self.convert(inner, depth + 1))
            return items
        return self.convert(self._to_builtin(value), depth + 1)

    def _text(self, text: str) -> str:
        if self._describe_base64 and len(text) > _MAX_BINARY and _BASE64.fullmatch(text):
            text = text if len(set(text[:_MAX_BINARY])) < 20 else _description(text.encode(), "characters of base64")
        self.room -= len(text)
        return text if self.room >= 0 else text[: max(len(text) + int(self.room), 0)] + CUT

    def _to_builtin(self, value: Any) -> Any:
        """Return an object's contents as a dict or a list if it has any, or else its text."""
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if isinstance(value, (bytes, bytearray)) and len(value) > _MAX_BINARY and b"\0" in value:
            return _description(value, "bytes")
        if hasattr(type(value), "tolist") and isinstance(size := getattr(value, "size", 0), int) and size > self.room:
            self.room = -1  # A large array is not expanded only to be cut.
            return CUT
        for method in ("model_dump", "tolist"):  # pydantic, numpy
            if hasattr(type(value), method):
                return getattr(value, method)()
        if isinstance(value, (set, frozenset)):
            return sorted(value, key=repr)
        # A memory address would differ between processes, and make one call look like two.
        return re.sub(r" at 0x[0-9a-f]+>", ">", str(value))


def _description(data: bytes | bytearray, unit: str) -> str:
    """Describe binary data. The hash keeps two different images from counting as a repeat."""
    return f"<{len(data):,} {unit}, sha256 {hashlib.sha256(data).hexdigest()[:12]}>"
