"""Bytes on disk to text, through gzip, byte-order marks and Windows encodings."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from ope.errors import InputError
from ope.files.limits import EXPANDS_TOO_FAR, MAX_TEXT, most_unpacked

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
_OR_WINDOWS, _PIECE = "stepin-windows-1252", 2**22


def _as_windows(fault: Any) -> tuple[str, int]:
    return fault.object[fault.start : fault.end].decode("cp1252", "replace"), fault.end


codecs.register_error(_OR_WINDOWS, _as_windows)


class _Unzipped(gzip.GzipFile):
    """Stops at a bomb, long before its end."""

    def read1(self, size: int = -1) -> bytes:
        data = super().read1(size)
        assert self.myfileobj is not None
        if self.tell() > most_unpacked(self.myfileobj.tell()):
            raise OSError(EXPANDS_TOO_FAR)
        return data


@contextmanager
def opened_text(path: Path, error: type[InputError]) -> Iterator[TextIO]:
    """With \\n line ends. Bytes that are not UTF-8 are taken for Windows-1252."""
    try:
        with path.open("rb") as file:
            zipped = file.read(2) == b"\x1f\x8b"
        with _Unzipped(path) if zipped else path.open("rb") as raw:
            encoding = _encoding(raw.peek(4)[:4])
            yield io.TextIOWrapper(raw, encoding, _OR_WINDOWS if encoding == "utf-8-sig" else "strict")
    except (OSError, EOFError, zlib.error) as cause:
        reason = getattr(cause, "strerror", None) or cause
        raise error(f"{path}: cannot be read ({reason}). Check the path, and that the file is whole.") from None
    except UnicodeError:
        raise _not_text(path, error) from None


def _encoding(start: bytes) -> str:
    if marked := next((encoding for marks, encoding in _MARKS if start.startswith(marks)), None):
        return marked
    return "utf-8-sig" if b"\0" not in start else "utf-16-be" if start[0] == 0 else "utf-16-le"


def read_text(path: Path, error: type[InputError], limit: int = MAX_TEXT) -> str:
    pieces, size = [], 0
    with opened_text(path, error) as text:
        size_on_disk = path.stat().st_size
        while size <= limit and size_on_disk <= 4 * limit and (piece := text.read(_PIECE)):
            if "\0" in piece:
                raise _not_text(path, error)
            pieces.append(piece)
            size += len(piece)
    if size > limit or size_on_disk > 4 * limit:
        fix = "Save it as Parquet." if limit == MAX_TEXT else "Check it is the right file."
        raise error(f"{path}: holds more than the limit of {limit:,} characters. {fix}")
    return "".join(pieces).rstrip("\x1a")


def _not_text(path: Path, error: type[InputError]) -> InputError:
    return error(
        f"{path}: is not text, or is damaged. Save it again as UTF-8 text; gzip is the one packing that is read."
    )
