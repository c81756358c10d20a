"""Column names match whatever their case and spacing."""

import re
from collections.abc import Iterable


def normalised(name: str) -> str:
    """'Shadow Verdict', 'shadow-verdict' and 'ShadowVerdict' all give 'shadow_verdict'."""
    split = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.strip())
    return re.sub(r"[\s_.\-]+", "_", split).casefold()


def find_name(name: str, names: Iterable[str]) -> str | None:
    """The name itself if present, or else its one other spelling."""
    names = list(names)
    if name in names:
        return name
    matches = [other for other in names if normalised(str(other)) == normalised(name)]
    return matches[0] if len(matches) == 1 else None


def as_names(names: str | Iterable[str] | None) -> list[str]:
    """From none, one, or several."""
    return [] if names is None else [str(names)] if isinstance(names, (str, int)) else [str(name) for name in names]
