"""Split a user's message into clauses of tokens, leaving out whatever the user quoted or pasted."""

import re
from collections.abc import Collection
from itertools import groupby
from typing import NamedTuple

_MAX_CHARACTERS = 4000
# Code, quotations, a harness's tags, and lines from a terminal or a log.
_QUOTED = re.compile(
    r"""```.*?(?:```|\Z)|`[^`\n]*`|"[^"\n]*"|\u201c[^\u201d\n]*\u201d|\u00ab[^\u00bb\n]*\u00bb|(?<!\w)'[^'\n]*'(?!\w)"""
    r"|<(command-[\w-]+|local-command-\w+|system-reminder)>.*?(?:</\1>|\Z)"
    r"|^(?:>|\$ |    |\t|\[?\d{4}-\d\d-\d\d|\[?\d\d:\d\d:\d\d|Traceback"
    r"|\[?(?:ERROR|WARN|INFO|DEBUG|FAIL|FATAL)|[\w.]*(?:Error|Exception):)[^\n]*",
    re.DOTALL | re.MULTILINE,
)
_CLAUSE = re.compile(r"[^.,;:!?\n\u3001\u3002\uff01\uff0c\uff1f\u2014]+[!?\uff1f]*")
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # scripts that put no spaces between words
_TOKEN = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+(?:'\w+)?|[*^$]")
_ENDINGS = {"n't": "not", "'s": "is", "'re": "are", "'m": "am", "'ve": "have", "'ll": "will", "'d": "would"}
_IRREGULAR = dict.fromkeys(("can't", "cant", "cannot"), "can not")
_IRREGULAR |= {"won't": "will not", "thats": "that is", "youre": "you are"}
_IRREGULAR |= {f"{verb}nt": f"{verb} not" for verb in ("do", "does", "did", "is", "was")}


class Clause(NamedTuple):
    """One clause of a message. `text` is the whole stretch between punctuation marks that holds it."""

    text: str
    tokens: list[str]
    is_question: bool


def tokenize(text: str) -> list[str]:
    """Return the words of a text in lower case, with contractions written out."""
    tokens = []
    for word in _TOKEN.findall(text.casefold().replace("\u2019", "'")):
        if word in _IRREGULAR:
            tokens += _IRREGULAR[word].split()
        elif "'" in word and (ending := next((each for each in _ENDINGS if word.endswith(each)), None)):
            tokens += [word.removesuffix(ending), _ENDINGS[ending]]
        else:
            tokens.append(word)
    return tokens


def split_clauses(text: str, breaks: Collection[str]) -> list[Clause]:
    """Return the clauses of a message, which end at punctuation and at the words in `breaks`, such as "but"."""
    clauses = []
    for found in _CLAUSE.findall(_QUOTED.sub("\n", text)[:_MAX_CHARACTERS]):
        for is_break, tokens in groupby(tokenize(found), key=breaks.__contains__):
            if not is_break:
                clauses.append(Clause(found.strip(), list(tokens), found.endswith(("?", "\uff1f"))))
    return clauses
