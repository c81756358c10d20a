"""Settings files."""

import tomllib
from pathlib import Path
from typing import Any

from ope.errors import InputError
from ope.files.text import read_text

_MAX_BYTES = 2**20


def read_toml(path: Path, error: type[InputError]) -> dict[str, Any]:
    text = read_text(path, error, _MAX_BYTES)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as cause:
        raise error(f"{path}: is not valid TOML: {cause}. Write key = value, with text in straight quotes.") from None
