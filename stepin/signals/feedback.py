"""Signals in what users say: by phrases first, and then by a small classifier."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ope.errors import InputError, choices, shown
from ope.files.settings import read_toml
from stepin.signals.wording import Clause, clauses_of, tokens_of

GOOD, BAD = ("confirmation", "praise"), ("complaint", "correction")
_KEYS = {"phrases": (*GOOD, *BAD, "reminder", "polite"), "examples": (*GOOD, *BAD, "none")}
_WORD_LISTS = ("negations", "hedges", "clause_breaks")
_MOST_SKIPPED, _NEGATION_REACH, _SURE = 3, 3, 0.7


class Signal(NamedTuple):
    signal: str
    evidence: str  # the text that caused it
    by: str = "rule"


class Feedback:
    """`own` is a TOML file that adds to the English rules."""

    def __init__(self, own: Path | None = None) -> None:
        files = [_checked(path) for path in (Path(__file__).with_name("english.toml"), own) if path]
        self._negations, self._hedges, self._breaks = (
            {word.casefold() for file in files for word in file.get(name, ())} for name in _WORD_LISTS
        )
        self._examples = [
            (text, name) for file in files for name, texts in file.get("examples", {}).items() for text in texts
        ]
        self._by_first: dict[str, list[tuple[str, bool, list[str]]]] = defaultdict(list)
        for name, phrases in (item for file in files for item in file.get("phrases", {}).items()):
            for tokens in map(tokens_of, phrases):
                if words := tokens[tokens[:1] == ["^"] :]:
                    self._by_first[words[0]].append((name, tokens[0] == "^", words[1:]))

    def signals(self, texts: list[str]) -> list[list[Signal]]:
        """For each turn, in the order in which they were said."""
        found, unmatched = [], []
        for k, text in enumerate(texts):
            clauses = clauses_of(text, self._breaks)
            found.append(list(dict.fromkeys(signal for clause in clauses for signal in self._by_rule(clause))))
            if all(each.signal == "polite" for each in found[-1]):
                unmatched += [(k, clause) for clause in clauses if len(clause.tokens) > 1]
        if unmatched:
            classifier = self._classifier
            chances = classifier.predict_proba([self._terms(clause.tokens) for _, clause in unmatched])
            for row in np.flatnonzero(chances.max(axis=1) >= _SURE):
                (k, clause), name = unmatched[row], str(classifier.classes_[chances[row].argmax()])
                doubtful = clause.asks or not (self._hedges | self._negations).isdisjoint(clause.tokens[1:])
                if name in BAD or (name in GOOD and not doubtful):
                    found[k].append(Signal(name, clause.text, "classifier"))
        return found

    def _by_rule(self, clause: Clause) -> Iterator[Signal]:
        """Good news that is negated is a complaint. Anything else that is negated, hedged or only asked is nothing."""
        tokens = clause.tokens
        for start, token in enumerate(tokens):
            for name, opens, rest in self._by_first.get(token, ()):
                if (opens and start) or (within := self._matched(tokens, start + 1, rest)) is None:
                    continue
                if not self._hedges.isdisjoint(tokens[:start]) or (clause.asks and name in GOOD):
                    continue
                if not (within or not self._negations.isdisjoint(tokens[max(0, start - _NEGATION_REACH) : start])):
                    yield Signal(name, clause.text)
                elif name in GOOD:
                    yield Signal("complaint", clause.text)

    def _matched(self, tokens: list[str], at: int, rest: list[str]) -> bool | None:
        """None if the rest of a phrase does not follow, and otherwise whether a negation lies inside it."""
        if not rest or rest[0] == "$":
            return False if not rest or at == len(tokens) else None
        if rest[0] == "*":
            for stop in range(at, min(at + _MOST_SKIPPED, len(tokens)) + 1):
                if (negated := self._matched(tokens, stop, rest[1:])) is not None:
                    return negated or not self._negations.isdisjoint(tokens[at:stop])
        elif at < len(tokens) and tokens[at] == rest[0]:
            return self._matched(tokens, at + 1, rest[1:])
        elif at < len(tokens) and tokens[at] in self._negations and self._matched(tokens, at + 1, rest) is not None:
            return True
        return None

    def _terms(self, tokens: list[str]) -> list[str]:
        """Words and pairs. Those after a negation are other words."""
        first = next((k for k, token in enumerate(tokens) if token in self._negations), len(tokens))
        words = tokens[: first + 1] + ["!" + token for token in tokens[first + 1 :]]
        return words + [f"{a} {b}" for a, b in pairwise(words)]

    @cached_property
    def _classifier(self) -> Any:
        from sklearn.feature_extraction.text import CountVectorizer
        from sklearn.linear_model import LogisticRegression
        from sklearn.pipeline import make_pipeline

        model = make_pipeline(CountVectorizer(analyzer=list, binary=True), LogisticRegression(C=5.0, max_iter=500))
        return model.fit(
            [self._terms(tokens_of(text)) for text, _ in self._examples], [name for _, name in self._examples]
        )


def _checked(path: Path) -> dict[str, Any]:
    file = read_toml(path, InputError)
    for key, value in file.items():
        if key not in (*_KEYS, *_WORD_LISTS):
            raise InputError(f"{path}: {shown(key)} is not a setting. {choices(key, (*_KEYS, *_WORD_LISTS))}")
        if key in _KEYS and not isinstance(value, dict):
            raise InputError(f"{path}: {key} must be a table. Write [{key}], and under it a list for each signal.")
        for name, texts in value.items() if key in _KEYS else [(key, value)]:
            if key in _KEYS and name not in _KEYS[key]:
                raise InputError(f"{path}: {key} has no signal {shown(name)}. {choices(name, _KEYS[key])}")
            if not (isinstance(texts, list) and all(isinstance(text, str) and text.count("*") < 4 for text in texts)):
                raise InputError(
                    f'{path}: {name} must be a list of texts, as in ["one", "two"], with at most three * each.'
                )
    return file
