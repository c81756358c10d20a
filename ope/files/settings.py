"""Settings files, and what to say of a wrong setting."""

import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ope.errors import InputError, choices, shown
from ope.files.limits import MAX_NESTING
from ope.files.text import read_text

_MAX_CHARACTERS = 2**20
# tomllib's work grows with the square of a dotted key's length.
_DEEP_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+){{{MAX_NESTING}}}""")


def read_toml(path: Path, error: type[InputError], encoding: str | None = None) -> dict[str, Any]:
    text = read_text(path, error, _MAX_CHARACTERS, encoding)
    try:
        if _DEEP_KEY.search(text):
            raise RecursionError
        return tomllib.loads(text)
    except RecursionError:
        raise error(f"{path}: is nested more than {MAX_NESTING} deep. Check it is the right file.") from None
    except ValueError as cause:
        fix = "Write key = value, with text in straight quotes."
        if "\N{NO-BREAK SPACE}" in text:
            fix += " It has no-break spaces, as pasted text may: type them again."
        raise error(f"{path}: is not valid TOML: {cause}. {fix}") from None


def explained(fault: Any, place: str, known: Iterable[str], misplaced: bool = False) -> str:
    """One of pydantic's faults. `known` are the keys allowed there; a `misplaced` one belongs at the top."""
    moved = "Put it above the first [table]." * misplaced
    if fault["type"] == "missing":
        return f"{shown(place, 200)} is missing. Add it."
    if fault["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return f"{shown(place, 200)} is not a setting. {moved or choices(str(fault['loc'][-1]), known)}"
    quoted = isinstance(fault["input"], str) and fault["type"] in ("int_type", "float_type", "bool_type")
    fix = moved or "Write it without quotes." * quoted
    return f"{shown(place, 200)} is {shown(fault['input'])}. {fault['msg']}. {fix}".strip()
