"""The journal in a run's folder. Each finished job is appended to it, so that a killed run can resume."""

import fcntl
import io
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from ope.errors import InputError
from ope.files.writing import check_free, writing_to


class Journal:
    """The results of finished jobs.

    Attributes:
        done: Each job's result, by key.
        from_version_1: The keys of the results that were stored in format version 1, which defined `flagged`
            differently. Such a line's key starts with "_Piece", so it stays recognizable however often a run resumes.
    """

    def __init__(self, file: IO[bytes], lines: Iterable[bytes] = ()) -> None:
        self._file = file
        self.done: dict[str, Any] = {}
        self.from_version_1: set[str] = set()
        for line in lines:
            with suppress(ValueError, TypeError, AttributeError):  # the job of a damaged line is run again
                key, value = json.loads(line)
                if key.startswith("_Piece"):
                    key = key.replace("_Piece", "_Job", 1)
                    self.from_version_1.add(key)
                self.done[key] = value

    def add(self, key: str, value: Any) -> None:
        self.done[key] = value
        _write_line(self._file, [key, value])


@contextmanager
def open_journal(folder: Path | None, manifest: dict[str, Any], overwrite: bool) -> Iterator[Journal]:
    """Lock and yield the folder's journal, and delete it if the block ends without an exception.

    The first line is the manifest, so that results that were computed with other settings are never mixed.
    Without a folder, the journal is kept in memory.
    """
    if folder is None:
        yield Journal(io.BytesIO())
        return
    path = folder / "journal.jsonl"
    check_free(folder, overwrite or path.exists(), folder=True)
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"{folder}: another run is using it. Wait for that, or choose another path.") from None
            file.seek(0)
            lines = [line for line in file if line.endswith(b"\n")]  # a kill can cut the last line short
            if lines and not _is_same_run(lines[0], manifest):
                if not overwrite:
                    raise InputError(
                        f"{folder}: holds an unfinished run with other settings, other code for an estimator, or "
                        "another version of stepin. Resume it with its own command and version, or pass --overwrite "
                        "to start again."
                    )
                lines = []
            file.truncate(sum(map(len, lines)))
            if not lines:
                _write_line(file, manifest)
            yield Journal(file, lines[1:])
        path.unlink()


def _is_same_run(header: bytes, manifest: dict[str, Any]) -> bool:
    """Return whether a journal that starts with this line may be resumed under this manifest."""
    with suppress(ValueError, TypeError, KeyError):  # a damaged line matches nothing
        stored = json.loads(header)
        if stored["format_version"] == 1:  # it came from an earlier release, so only the user's settings must match
            stored |= {name: manifest[name] for name in ("format_version", "version", "tuning")}
        return json.dumps(stored, sort_keys=True) == json.dumps(manifest, sort_keys=True)
    return False


def _write_line(file: IO[bytes], value: Any) -> None:
    file.write(json.dumps(value).encode() + b"\n")
    file.flush()
