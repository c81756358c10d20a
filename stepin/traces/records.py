"""The JSON records of a file of any size, one at a time."""

import io
import json
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from ope.errors import InputError
from ope.files.json_text import parse_json, parse_json_at
from ope.files.limits import EXPANDS_TOO_FAR, MAX_RECORD, most_unpacked
from ope.files.text import opened_text

_LISTS = ("simulations", "samples")  # a file's long part, after its header
_CHUNK, _LONGEST_FIRST_LINE = 2**20, 2**23
_ZSTANDARD = 93
_CONTENT = re.compile(r"[^\s,]")

Report = Callable[[str, str], None]  # where, and what is wrong


class Record(NamedTuple):
    place: str
    value: Any
    header: dict[str, Any]


def records(path: Path, report: Report) -> Iterator[Record]:
    with opened_text(path, InputError) as text:
        if text.read(4) == "PK\x03\x04":
            yield from _archived(path, report)
            return
        text.seek(0)
        while (first := text.readline(_LONGEST_FIRST_LINE)) and not first.strip():
            pass
        by_line = _is_one_of_many(first, text, {".jsonl", ".ndjson"}.intersection(path.suffixes))
        text.seek(0)
        yield from _lines(text, report) if by_line else _Document(text, report).records()


def _is_one_of_many(first: str, text: TextIO, named_so: object) -> bool:
    if first.strip() in ("{", "[") or first.lstrip().startswith("[{"):
        return False
    return bool(named_so) or (first.endswith("\n") and text.readline(80).startswith("{"))


def _lines(text: TextIO, report: Report) -> Iterator[Record]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD), ""), start=1):
        if len(line) == MAX_RECORD:
            report(f"line {number}", f"is over the limit of {MAX_RECORD:,} characters, so the rest was not read")
            return
        if line.strip():
            try:
                value = parse_json(line.lstrip("\ufeff").rstrip(", \n"))
            except json.JSONDecodeError as cause:
                report(f"line {number}", f"is not valid JSON ({cause.msg})")
                continue
            listed = isinstance(value, dict) and next(
                (value[key] for key in _LISTS if isinstance(value.get(key), list)), None
            )
            yield from (Record(f"line {number}", each, value if listed else {}) for each in listed or [value])


class _Document:
    """Streaming parsers refuse the NaN and the 128-bit integers in these files, so `json` reads each piece."""

    def __init__(self, text: TextIO, report: Report) -> None:
        self._text, self._report, self._buffer, self._at, self._count = text, report, "", 0, 0

    def records(self) -> Iterator[Record]:
        try:
            while opening := self._peek():
                yield from self._items({}) if opening == "[" else self._object()
        except json.JSONDecodeError as cause:
            self._report(f"record {self._count + 1}", f"is not valid JSON ({cause.msg}), so the rest was not read")

    def _object(self) -> Iterator[Record]:
        self._expect("{")
        header: dict[str, Any] = {}
        listed = False
        while self._peek() != "}":
            key = str(self._value())
            self._expect(":")
            if key in _LISTS and self._peek() == "[":
                listed = True
                yield from self._items(header)
            else:
                header[key] = self._value()
        self._at += 1
        if not listed:
            yield self._numbered(header, {})

    def _items(self, header: dict[str, Any]) -> Iterator[Record]:
        self._at += 1
        while self._peek() != "]":
            yield self._numbered(self._value(), header)
        self._at += 1

    def _numbered(self, value: Any, header: dict[str, Any]) -> Record:
        self._count += 1
        return Record(f"record {self._count}", value, header)

    def _expect(self, mark: str) -> None:
        if self._peek() != mark:
            raise json.JSONDecodeError(f"Expecting {mark}", "", 0)
        self._at += 1

    def _peek(self) -> str:
        while True:
            self._at = found.start() if (found := _CONTENT.search(self._buffer, self._at)) else len(self._buffer)
            if self._at < len(self._buffer) or not self._more():
                return self._buffer[self._at : self._at + 1]

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = parse_json_at(self._buffer, self._at)
            except json.JSONDecodeError as cause:
                cut_short = cause.pos > len(self._buffer) - 16 or cause.msg.startswith("Unterminated")
                if not (cut_short and self._more()):
                    raise
            else:
                if len(self._buffer) - end > 2 or not self._more():  # a number may go on
                    self._at = end
                    return value

    def _more(self) -> bool:
        if len(self._buffer) - self._at > MAX_RECORD:
            raise json.JSONDecodeError(f"it is over the limit of {MAX_RECORD:,} characters", "", 0)
        if more := self._text.read(max(_CHUNK, len(self._buffer) - self._at)):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)


def _archived(path: Path, report: Report) -> Iterator[Record]:
    """An Inspect .eval file. A sample that was written twice counts once, as its last version."""
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as cause:
        raise OSError(cause) from None
    with archive:
        members = {each.filename: each for each in archive.infolist()}
        if sum(each.file_size for each in members.values()) > most_unpacked(path.stat().st_size):
            raise OSError(EXPANDS_TOO_FAR)
        heads = [name for name in ("header.json", "_journal/start.json") if name in members][:1]
        header: dict[str, Any] = {}
        for name in chain(heads, (name for name in members if name.startswith("samples/") and name.endswith(".json"))):
            try:
                value = parse_json(_member(archive, members[name], path))
            except (ValueError, RuntimeError, OSError, EOFError, struct.error, zipfile.BadZipFile, zlib.error) as cause:
                report(name, f"cannot be read ({str(cause)[:100]})")
                continue
            if name in heads:
                header = value if isinstance(value, dict) else {}
            else:
                yield Record(name, value, header)


def _member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path) -> bytes:
    if max(member.file_size, member.compress_size) > MAX_RECORD:
        raise ValueError(f"it is over the limit of {MAX_RECORD:,} bytes")
    if member.compress_type != _ZSTANDARD:
        with archive.open(member) as packed:
            return packed.read(member.file_size)
    import pyarrow as pa  # zipfile has no Zstandard before Python 3.14

    with path.open("rb") as file:
        file.seek(member.header_offset + 26)
        file.seek(sum(struct.unpack("<HH", file.read(4))), io.SEEK_CUR)
        with pa.CompressedInputStream(pa.BufferReader(file.read(member.compress_size)), "zstd") as stream:
            return stream.read(member.file_size)
