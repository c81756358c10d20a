"""From any value to JSON that holds no secrets, and back."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ope.errors import InputError
from ope.files.names import normalised

MARK = "[redacted]"
_MAX_DEPTH, _LEAST_ECHO = 50, 6
_SHORTEST_MATCH = 7  # of the patterns below
_WORDS = r"pass(?:word|wd|phrase)|secret|token|(?:api|access|private|secret)_?key|authorization|credentials?|cookie"
_SECRET_NAME = re.compile(rf"(?:^|_)(?:{_WORDS})$")
_NOT_SECRET_NAME = re.compile(r"(?:page|next|cursor|continuation)_token$")
# Where a pattern has a group, only that is the secret.
_PATTERNS = (
    r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----(?:(?!-----END)[\s\S])*(?:-----END [A-Z ]{0,30}PRIVATE KEY-----)?",
    r"\b(?:sk-|[sr]k_(?:live|test)_|gh[pousr]_|github_pat_|glpat-|xox[abeprs]-|hf_|AIza)[\w-]{16,}",
    r"\b(?:AKIA|ASIA)[0-9A-Z]{16}\b",
    r"(?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",
    r"(?i:\bbearer|authorization\W{1,4}basic) +([\w.~+/=-]{12,})",
    r"://[^\s:/@]{1,100}:([^\s/@]{1,200})@",
    rf"""(?i:{_WORDS})\\?["']? ?[=:] ?"""
    r"""(?:"([^"\n]+)"|'([^'\n]+)'|\\?"?((?!\[redacted|(?i:bearer|basic) )[^\s"'\\&,;]{4,}))""",
)


class Redactor:
    def __init__(self, secrets: Iterable[str | re.Pattern[str]] = ()) -> None:
        self._own = [re.compile(re.escape(each)) if isinstance(each, str) else each for each in secrets if each]
        self._patterns = [*self._own, *map(re.compile, _PATTERNS)]

    def clean(self, value: Any, known: Iterable[str] = ()) -> Any:
        """`known` secrets are removed wherever they turn up, as when a tool echoes its arguments."""
        return self._walk(value, dict.fromkeys(known, MARK), False, 0, False)

    def numbered(self, value: Any) -> tuple[Any, dict[str, str]]:
        """With a mark of its own for each secret, so that `restored` can put them back."""
        marks: dict[str, str] = {}
        cleaned = self._walk(value, marks, True, 0, False)
        return self._walk(value, marks, True, 0, False) if marks else cleaned, marks

    def _walk(self, value: Any, marks: dict[str, str], number: bool, depth: int, secret: bool) -> Any:
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, (str, int, float)):
            if secret and value != "" and not str(value).startswith(MARK[:-1]):
                return _mark(str(value), marks, number)
            return self._text(value, marks, number) if isinstance(value, str) else value
        if depth == _MAX_DEPTH:
            raise InputError(f"A call, its context or its result is nested over {_MAX_DEPTH} deep, or holds itself.")
        if isinstance(value, (dict, Mapping)):
            return {
                self._text(str(name), marks, number): self._walk(
                    inner, marks, number, depth + 1, secret or _names_a_secret(str(name))
                )
                for name, inner in value.items()
            }
        if isinstance(value, (list, tuple)):
            return [self._walk(inner, marks, number, depth + 1, secret) for inner in value]
        return self._walk(_simpler(value), marks, number, depth + 1, secret)

    def _text(self, text: str, marks: dict[str, str], number: bool) -> str:
        def replaced(found: re.Match[str]) -> str:
            start, stop = found.span(found.lastindex or 0)
            if text[start:stop].startswith(MARK[:-1]):
                return found[0]
            return text[found.start() : start] + _mark(text[start:stop], marks, number) + text[stop : found.end()]

        for secret, mark in marks.items():
            text = text.replace(secret, mark) if len(secret) >= _LEAST_ECHO else text
        for pattern in self._patterns if len(text) >= _SHORTEST_MATCH else self._own:
            text = pattern.sub(replaced, text)
        return text


def _mark(secret: str, marks: dict[str, str], number: bool) -> str:
    return marks.setdefault(secret, f"[redacted {len(marks) + 1}]" if number else MARK)


@functools.lru_cache(maxsize=1024)
def _names_a_secret(name: str) -> bool:
    name = normalised(name)
    return bool(_SECRET_NAME.search(name)) and not _NOT_SECRET_NAME.search(name)


def _simpler(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    for method in ("model_dump", "tolist"):  # pydantic, numpy
        if hasattr(type(value), method):
            return getattr(value, method)()
    if isinstance(value, (set, frozenset)):
        return sorted(value, key=repr)
    # An address would differ between processes, and make one call look like two.
    return re.sub(r" at 0x[0-9a-f]+>", ">", str(value))


def restored(value: Any, marks: Mapping[str, str]) -> Any:
    if isinstance(value, str):
        for secret, mark in marks.items():
            value = value.replace(mark, secret)
        return value
    if isinstance(value, Mapping):
        return {name: restored(inner, marks) for name, inner in value.items()}
    return [restored(inner, marks) for inner in value] if isinstance(value, list) else value
