"""Limits on the size of input files. docs/limits.md lists these with stepin's other limits."""

MAX_TEXT = 2**31  # characters in one text table, which is read whole
MAX_LINE = 2**24  # characters on one line of a CSV file
MAX_RECORD = 2**28  # characters in one JSON record, or bytes in one member of an archive
MAX_COLUMNS = 2000
MAX_CELLS = 5 * 10**8
MAX_SHEET_CELLS = 5 * 10**7
MAX_NESTING = 100
MAX_EXPANSION = 300  # real logs compress 5 to 50 times, and a decompression bomb 1,000 times
EXPANDS_TOO_FAR = f"it unpacks to more than {MAX_EXPANSION} times its size"


def most_unpacked(packed: int) -> int:
    """Return the most bytes that `packed` compressed bytes may unpack to. Up to 32 MiB is always allowed."""
    return max(2**25, MAX_EXPANSION * packed)
