"""stepin tells you when it pays to review an AI agent in the middle of a task."""

import sys
from importlib.util import find_spec
from pathlib import Path

__all__: list[str] = []


def _report_hidden_packages() -> None:
    """Our packages have common names, and a user's own sim.py would otherwise cause baffling errors."""
    home = Path(__file__).resolve().parents[1]
    for name in ("ope", "policies", "sim"):
        try:
            spec = find_spec(name)
        except ValueError:  # already imported, from nowhere in particular
            continue
        if spec is not None and spec.origin and Path(spec.origin).resolve().parent != home / name:
            print(f"stepin: {spec.origin} hides stepin's own `{name}` package; rename it.", file=sys.stderr)


_report_hidden_packages()
