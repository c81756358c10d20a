"""A run's folder. Each finished piece is appended to a journal, so that a killed run resumes."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from ope.errors import InputError
from ope.files.writing import check_free, writing_to

FORMAT, FORMAT_VERSION = "stepin-bench", 1
_NAME = "journal.jsonl"


class Journal:
    def __init__(self, file: IO[bytes] | None = None, done: dict[str, Any] | None = None) -> None:
        self._file, self.done = file, done or {}

    def add(self, key: str, value: Any) -> None:
        self.done[key] = value
        if self._file is not None:
            self._file.write(json.dumps([key, value]).encode() + b"\n")
            self._file.flush()


@contextmanager
def journal_in(folder: Path | None, settings: dict[str, Any], overwrite: bool) -> Iterator[Journal]:
    """It is removed once the block has ended well."""
    if folder is None:
        yield Journal()
        return
    path = folder / _NAME
    check_free(folder, overwrite or path.exists(), folder=True)
    header = json.dumps({"format": FORMAT, "format_version": FORMAT_VERSION, **settings}).encode() + b"\n"
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"{folder}: another run is writing there. Wait for it, or choose another path."
                ) from None
            file.seek(0)
            lines = [line for line in file if line.endswith(b"\n")]  # a kill can cut the last one short
            if lines and lines[0] != header and not overwrite:
                raise InputError(
                    f"{folder}: holds an unfinished run with other settings, or other code for an estimator. "
                    "Repeat its command to resume it, or pass --overwrite to start again."
                )
            lines = lines if lines[:1] == [header] else []
            file.truncate(sum(map(len, lines)))
            file.write(b"" if lines else header)
            file.flush()
            yield Journal(file, _entries(lines[1:]))
        path.unlink()


def _entries(lines: list[bytes]) -> dict[str, Any]:
    done = {}
    for line in lines:
        with suppress(ValueError, TypeError):  # a damaged piece is simply run again
            key, value = json.loads(line)
            done[key] = value
    return done
