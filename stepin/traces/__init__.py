"""Read other tools' traces into one table of transcripts. docs/traces.md describes the formats and the columns."""

from stepin.traces.describing import describe
from stepin.traces.importing import import_traces

__all__ = ["describe", "import_traces"]
