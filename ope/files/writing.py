"""Atomic writes: an output appears complete, or not at all."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ope.errors import InputError


def check_free(target: Path, overwrite: bool, folder: bool = False) -> None:
    """Raise InputError if `target` is taken or cannot be created. Call this before spending work on the output."""
    parent = next(path for path in target.absolute().parents if path.exists())
    if not parent.is_dir():
        raise InputError(f"{target}: cannot be made, because {parent} is a file. Choose another path.")
    if not target.exists():
        return
    if target.is_dir() != folder:
        found, wanted = ("a file", "a folder") if folder else ("a folder", "a file")
        raise InputError(f"{target}: is {found}, but the output is {wanted}. Choose another path.")
    if not overwrite and (not folder or any(target.iterdir())):
        raise InputError(f"{target}: already exists. Choose another path, or pass --overwrite to replace it.")


@contextmanager
def staged(target: Path, overwrite: bool, folder: bool = False) -> Iterator[Path]:
    """Yield a temporary path to write to, and move it to `target` only if the block ends without an error.

    In an existing folder, only the entries of the same names are replaced: the user's other files stay.
    """
    check_free(target, overwrite, folder)
    target = target.resolve()
    parent = next(path for path in (target, *target.parents) if path.is_dir())
    # The draft must be on the target's file system, because only there is a rename atomic.
    with writing_to(target), tempfile.TemporaryDirectory(dir=parent, prefix=".stepin-") as scratch:
        draft = Path(scratch, "new", target.name)
        (draft if folder else draft.parent).mkdir(parents=True)
        yield draft
        target.parent.mkdir(parents=True, exist_ok=True)
        for taken in [target / entry.name for entry in draft.iterdir()] if folder else [target]:
            check_free(taken, overwrite, taken.is_dir())  # another program may have made it meanwhile
        if target.is_dir():
            _move_entries(draft, target, Path(scratch, "old"))
        else:
            draft.replace(target)


@contextmanager
def writing_to(target: Path) -> Iterator[None]:
    """Turn an OSError in the block into an InputError that names `target`."""
    try:
        yield
    except OSError as cause:
        raise InputError(
            f"{target}: cannot be written ({cause.strerror or cause}). Check its permissions and free space."
        ) from None


def _move_entries(draft: Path, target: Path, old: Path) -> None:
    """Move the entries of `draft` into `target`. Those they replace wait in `old`, and return if anything fails."""
    old.mkdir()
    names = sorted(entry.name for entry in draft.iterdir())
    try:
        for name in names:
            if (target / name).exists():
                (target / name).rename(old / name)
        for name in names:
            (draft / name).rename(target / name)
    except BaseException:
        for name in names:
            if not (draft / name).exists():
                shutil.move(target / name, draft / name)
            if (old / name).exists():
                (old / name).rename(target / name)
        raise
