"""The journal in a run's folder. Each finished job is appended to it, so that a killed run can resume."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from ope.errors import InputError
from ope.files.writing import check_free, writing_to


class Journal:
    """The results of finished jobs, by key, in `done`. Without a file, they are kept only in memory."""

    def __init__(self, file: IO[bytes] | None = None) -> None:
        self._file = file
        self.done: dict[str, Any] = {}

    def add(self, key: str, value: Any) -> None:
        self.done[key] = value
        if self._file is not None:
            self._file.write(json.dumps([key, value]).encode() + b"\n")
            self._file.flush()


@contextmanager
def open_journal(folder: Path | None, manifest: dict[str, Any], overwrite: bool) -> Iterator[Journal]:
    """Lock and yield the folder's journal, and delete it if the block ends without an exception.

    The first line is the manifest. A journal is resumed only if that is unchanged, so results that were computed
    with other settings, tuning constants or definitions are never mixed.
    """
    if folder is None:
        yield Journal()
        return
    path = folder / "journal.jsonl"
    check_free(folder, overwrite or path.exists(), folder=True)
    header = json.dumps(manifest).encode() + b"\n"
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"{folder}: another run is using it. Wait for that, or choose another path.") from None
            file.seek(0)
            lines = [line for line in file if line.endswith(b"\n")]  # a kill can cut the last line short
            if lines and lines[0] != header and not overwrite:
                raise InputError(
                    f"{folder}: holds an unfinished run with other settings, other code for an estimator, or another "
                    "version of stepin. Resume it with its own command and version, or pass --overwrite to start again."
                )
            lines = lines if lines[:1] == [header] else []
            file.truncate(sum(map(len, lines)))
            file.write(b"" if lines else header)
            file.flush()
            journal = Journal(file)
            for line in lines[1:]:
                with suppress(ValueError, TypeError):  # the job of a damaged line is run again
                    key, value = json.loads(line)
                    journal.done[key] = value
            yield journal
        path.unlink()
