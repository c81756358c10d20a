"""Text for a terminal."""


def printable(text: object) -> str:
    """Users' text cannot send control codes to the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))
