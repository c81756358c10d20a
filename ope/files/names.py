"""Match column names whatever their case and spacing."""

import re
from collections.abc import Iterable


def normalised(name: str) -> str:
    """Return a name in snake case: 'Shadow Verdict', 'shadow-verdict' and 'ShadowVerdict' give 'shadow_verdict'."""
    if name.isalnum() and name.islower():  # Most names are, and a live decision looks at each of its features' names.
        return name.casefold()
    split = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.strip())
    return re.sub(r"[\s_.\-]+", "_", split).casefold()


def find_name(name: str, names: Iterable[str]) -> str | None:
    """Return `name` if it is among `names`, or else the only other spelling of it there, or else None."""
    names = list(names)
    if name in names:
        return name
    wanted = normalised(name)
    matches = [other for other in names if normalised(str(other)) == wanted]
    return matches[0] if len(matches) == 1 else None


def as_names(names: str | Iterable[str] | None) -> list[str]:
    """Return a list of names, from an argument that may be None, one name or several."""
    return [] if names is None else [str(names)] if isinstance(names, (str, int)) else [str(name) for name in names]
