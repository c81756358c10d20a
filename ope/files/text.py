"""Bytes on disk to text."""

import codecs
import gzip
import zlib
from pathlib import Path

from ope.errors import InputError

MAX_UNZIPPED_BYTES = 2**31

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def read_text(path: Path, error: type[InputError], max_bytes: int | None = None) -> str:
    """The file's text with \\n line ends, through gzip, byte-order marks and Windows encodings."""
    try:
        with path.open("rb") as file:
            data = file.read(-1 if max_bytes is None else max_bytes + 1)
        if data.startswith(b"\x1f\x8b"):
            max_bytes = max_bytes or MAX_UNZIPPED_BYTES
            with gzip.open(path) as unzipped:
                data = unzipped.read(max_bytes + 1)
    except (OSError, EOFError, zlib.error) as cause:
        reason = getattr(cause, "strerror", None) or cause
        raise error(f"{path}: cannot be read ({reason}). Check the path and that the file is whole.") from None
    if max_bytes is not None and len(data) > max_bytes:
        raise error(f"{path}: holds more than the limit of {max_bytes:,} bytes of text. Check it is the right file.")
    text = _decode(data)
    if text is None or "\0" in text:
        raise error(f"{path}: is not text, or is damaged. Save it again as UTF-8 text.")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def _decode(data: bytes) -> str | None:
    encodings = [encoding for mark, encoding in _MARKS if data.startswith(mark)][:1]
    if not encodings and b"\0" in data[:4]:
        encodings = ["utf-16-be" if data[0] == 0 else "utf-16-le"]
    for encoding in encodings or ["utf-8", "cp1252"]:
        try:
            return data.decode(encoding)
        except UnicodeDecodeError:
            continue
    return None
