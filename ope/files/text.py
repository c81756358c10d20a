"""Read text files, gzipped or not, in Unicode, Windows-1252 or an encoding that the user names."""

import gzip
import io
import math
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ope.diagnostics import Code
from ope.errors import InputError, shown, warn
from ope.files.limits import EXPANDS_TOO_FAR, MAX_TEXT, most_unpacked

_ENCODING_FIX = "Save it as UTF-8. For a table or trace, you can instead add --encoding NAME (encoding= in Python)."
_NOT_TEXT = f"is not text in Unicode or Windows-1252. It may be damaged, or compressed but not by gzip. {_ENCODING_FIX}"


def read_text(path: Path, error: type[InputError], limit: int = MAX_TEXT, encoding: str | None = None) -> str:
    """Return the whole text of a file, with its line ends changed to line feeds.

    Raises `error` if the file cannot be read or decoded, or holds more than `limit` characters.
    """
    fix = "Save it as Parquet." if limit == MAX_TEXT else "Check that it is the right file."
    too_long = error(f"{path}: holds more than the limit of {limit:,} characters. {fix}")
    data = bytearray()
    with open_bytes(path, error) as file:
        while piece := file.read1(2**20):
            data += piece
            if max(len(data), path.stat().st_size) > 4 * limit:  # no character takes more than four bytes
                raise too_long
        text = data.decode(encoding) if encoding else decode(path, data)
    if text is None or "\0" in text:
        raise error(f"{path}: {_NOT_TEXT}")
    text = io.IncrementalNewlineDecoder(None, translate=True).decode(text, final=True)
    if len(text) > limit:
        raise too_long
    return text.removeprefix("\ufeff").rstrip("\x1a")  # old Windows programs end a file with Ctrl-Z


def decode(path: Path, data: bytes | bytearray) -> str | None:
    """Return bytes from `path` decoded as Unicode or, with a warning, as Windows-1252. Return None if neither fits."""
    from charset_normalizer import from_bytes

    # Almost any bytes are valid UTF-16, so without a byte-order mark it is allowed only if the text starts like it.
    allowed = ["utf_16", "utf_32", *(["utf_16_le", "utf_16_be"] if b"\0" in data[:4] else ["utf_8", "cp1252"])]
    # The library's threshold and ranking are meant for prose. They would refuse or garble tables of ids and symbols.
    matches = from_bytes(data, steps=1, threshold=math.inf, cp_isolation=allowed, preemptive_behaviour=False)
    if not matches:
        return None
    match = min(matches, key=lambda each: (each.encoding == "cp1252", each.chaos))
    if match.encoding == "cp1252" and b"\0" not in data:
        warn(
            Code.ASSUMED_ENCODING,
            f"{path}: is not UTF-8, so it was read as Windows-1252, which gives {shown(_non_ascii_cell(str(match)))}. "
            f"If that is wrong, the file has another encoding, such as cp1250. {_ENCODING_FIX}",
        )
    return str(match)


def _non_ascii_cell(text: str) -> str:
    """Return the first cell that holds a non-ASCII character, cut to 25 characters on each side of it."""
    at = next(re.finditer(r"[^\0-\x7f]", text)).start()
    if "\n" not in text.strip() and not text.startswith('{"'):
        return text[at]  # a single line that is not JSON may be a secret key, which must not be printed
    return next(cell for cell in re.split(r'[,;|"\t\r\n]', text[max(0, at - 25) : at + 25]) if not cell.isascii())


@contextmanager
def open_bytes(path: Path, error: type[InputError]) -> Iterator[Any]:
    """Open a file for binary reading, through gzip if need be. If the block cannot read or decode it, raise `error`."""
    try:
        with path.open("rb") as file:
            yield _LimitedGzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    except (OSError, EOFError, zlib.error) as cause:
        reason = getattr(cause, "strerror", None) or cause
        raise error(f"{path}: cannot be read ({reason}). Check the path, and that the file is complete.") from None
    except UnicodeError as cause:
        raise error(f"{path}: cannot be decoded ({cause}). {_ENCODING_FIX}") from None
    except LookupError as cause:  # the user named an encoding that Python does not know
        raise error(f"{path}: cannot be decoded ({cause}). Give --encoding a name such as cp1250.") from None


class _LimitedGzipFile(gzip.GzipFile):
    """A gzip reader that refuses a decompression bomb long before its end."""

    fileobj: Any

    def read1(self, size: int = -1) -> bytes:
        if self.tell() > most_unpacked(self.fileobj.tell()):
            raise OSError(EXPANDS_TOO_FAR)
        return super().read1(size)
