"""A user's own words, without what they quote or paste, as clauses of tokens."""

import re
from collections.abc import Collection
from typing import NamedTuple

_MOST_TEXT = 4000
_NOT_THEIRS = re.compile(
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
_IRREGULAR = {
    "can't": "can not",
    "cant": "can not",
    "cannot": "can not",
    "won't": "will not",
    "thats": "that is",
    "youre": "you are",
}
_IRREGULAR |= {f"{verb}nt": f"{verb} not" for verb in ("do", "does", "did", "is", "was")}


class Clause(NamedTuple):
    text: str
    tokens: list[str]
    asks: bool


def tokens_of(text: str) -> list[str]:
    tokens = []
    for word in _TOKEN.findall(text.casefold().replace("\u2019", "'")):
        if word in _IRREGULAR:
            tokens += _IRREGULAR[word].split()
        elif "'" in word and (ending := next((each for each in _ENDINGS if word.endswith(each)), None)):
            tokens += [word.removesuffix(ending), _ENDINGS[ending]]
        else:
            tokens.append(word)
    return tokens


def clauses_of(text: str, breaks: Collection[str]) -> list[Clause]:
    clauses = []
    for found in _CLAUSE.findall(_NOT_THEIRS.sub("\n", text)[:_MOST_TEXT]):
        tokens, asks, start = tokens_of(found), found.endswith(("?", "\uff1f")), 0
        for stop in [*(k for k, token in enumerate(tokens) if token in breaks), len(tokens)]:
            clauses += [Clause(found.strip(), tokens[start:stop], asks)] if stop > start else []
            start = stop + 1
    return clauses
