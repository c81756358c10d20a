"""Read TOML settings files, and explain an invalid setting."""

import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ope.errors import InputError, choices, shown
from ope.files.limits import MAX_NESTING
from ope.files.text import read_text

_MAX_CHARACTERS = 2**20
# Deep dotted keys are refused before parsing, because tomllib's work grows with the square of their length.
_DEEP_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+){{{MAX_NESTING}}}""")


def read_toml(path: Path, error: type[InputError]) -> dict[str, Any]:
    """Return the contents of a TOML file, or raise `error`."""
    text = read_text(path, error, _MAX_CHARACTERS)
    try:
        if _DEEP_KEY.search(text):
            raise RecursionError
        return tomllib.loads(text)
    except RecursionError:
        raise error(f"{path}: is nested more than {MAX_NESTING} deep. Check that it is the right file.") from None
    except ValueError as cause:
        fix = "Write key = value, with text in straight quotes."
        if "\N{NO-BREAK SPACE}" in text:
            fix += " The file has no-break spaces, as pasted text often does. Replace them with ordinary spaces."
        raise error(f"{path}: is not valid TOML: {cause}. {fix}") from None


def validation_message(fault: Any, place: str, known: Iterable[str], misplaced: bool = False) -> str:
    """Return the message for one of pydantic's validation errors, at the key whose dotted path is `place`.

    `known` are the keys that are allowed there. A `misplaced` key is valid, but only at the top level of the file.
    """
    key = shown(place, 200)
    fix = "Put it above the first [table]." if misplaced else ""
    if fault["type"] == "missing":
        return f"{key} is missing. Add it."
    if fault["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return f"{key} is not a setting. {fix or choices(str(fault['loc'][-1]), known)}"
    if not fix and isinstance(fault["input"], str) and fault["type"] in ("int_type", "float_type", "bool_type"):
        fix = "Write it without quotes."
    return f"{key} is {shown(fault['input'])}. {fault['msg']}. {fix}".strip()
