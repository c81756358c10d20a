"""How much an input file may hold. docs/limits.md lists these with the others."""

MAX_TEXT = 2**31  # bytes in one table, which is read whole
MAX_LINE = 2**24  # characters on one line of a CSV file
MAX_RECORD = 2**28  # characters in one JSON record, or bytes in one member of an archive
MAX_COLUMNS, MAX_CELLS, MAX_SHEET_CELLS = 2000, 5 * 10**8, 5 * 10**7
MAX_NESTING = 100
MAX_EXPANSION, _SURELY_HARMLESS = 300, 2**25  # real logs shrink 5 to 50 times, and a bomb 1,000

EXPANDS_TOO_FAR = f"it unpacks to more than {MAX_EXPANSION} times its size"


def most_unpacked(packed: int) -> int:
    return max(_SURELY_HARMLESS, MAX_EXPANSION * packed)
