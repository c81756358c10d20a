"""The sizes that the kernel has room for, and the features that it computes in every world."""

BITS, MAX_TREATMENTS, MAX_OBSERVED = 64, 7, 11
FEATURES = ("step", "tool", "point", "write", "risk", "errors", "repeats", "objections", "calls")
