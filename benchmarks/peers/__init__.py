"""stepin beside scope-rl, obp and DoubleML, each in an environment of its own, on the same logs."""

from benchmarks.peers.comparisons import accuracy, agreement, core, end_to_end

__all__ = ["accuracy", "agreement", "core", "end_to_end"]
