"""Conditions on features.

Each has `holds(frame)`, which returns a boolean array of shape [rows], and a `str()` that parses back to it. Plan
hashes and router checksums include that text, so its format must never change.
"""

import keyword
import operator
import unicodedata
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats
from ope.diagnostics import Code
from ope.errors import PolicyError, choices, shown, warn
from ope.files.cells import as_numbers, as_text, cell_text, parse_number
from ope.files.names import find_name
from ope.text.columns import coded_texts, lengths_of

WORDS = {"always": True, "true": True, "never": False, "false": False}
ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


@dataclass(frozen=True)
class Feature:
    """A feature's name, as a rule spells it."""

    name: str

    def __str__(self) -> str:
        plain = self.name.isidentifier() and unicodedata.is_normalized("NFKC", self.name)
        reserved = keyword.iskeyword(self.name) or self.name in (*WORDS, "logged")
        return self.name if plain and not reserved else f"`{self.name}`"

    def column(self, frame: pd.DataFrame) -> pd.Series:
        """Return its column, whose name may differ in case or separators. Raises `PolicyError` if there is none."""
        found = find_name(self.name, frame.columns)
        if found is None:
            raise PolicyError(f"there is no feature {shown(self.name)}. {choices(self.name, map(str, frame.columns))}")
        return frame[found]

    def numbers(self, frame: pd.DataFrame) -> Floats:
        """Return its values, with NaN where missing, shape [rows]. Raises `PolicyError` if any is text."""
        column = self.column(frame)
        numbers = as_numbers(column, letters=True)
        if numbers.unreadable.any():
            example = shown(column.iloc[int(np.argmax(numbers.unreadable))])
            raise PolicyError(
                f"{shown(self.name)} is used as a number, but holds text such as {example}. "
                f"Compare it with quoted text, as in {self} == {example}."
            )
        return numbers.values


@dataclass(frozen=True)
class Length(Feature):
    """The number of characters in a feature's text, which is 0 where it is missing."""

    def __str__(self) -> str:
        return f"len({super().__str__()})"

    def numbers(self, frame: pd.DataFrame) -> Floats:
        return lengths_of(self.column(frame))


@dataclass(frozen=True)
class Constant:
    """`always` or `never`."""

    value: bool

    def holds(self, frame: pd.DataFrame) -> Bools:
        return np.full(len(frame), self.value)

    def __str__(self) -> str:
        return "always" if self.value else "never"


ALWAYS, NEVER = Constant(True), Constant(False)


@dataclass(frozen=True)
class Order:
    """A comparison by <, <=, > or >=. It is false wherever either side is missing."""

    feature: Feature
    sign: str
    bound: float | Feature

    def holds(self, frame: pd.DataFrame) -> Bools:
        bound = self.bound.numbers(frame) if isinstance(self.bound, Feature) else self.bound
        return ORDERS[self.sign](self.feature.numbers(frame), bound)

    def __str__(self) -> str:
        return f"{self.feature} {self.sign} {_literal(self.bound)}"


@dataclass(frozen=True)
class OneOf:
    """A test that a feature has one of the listed values: `==`, `in [...]` or `is None`."""

    feature: Feature
    values: tuple[float | str | None, ...]  # None stands for a missing value

    def holds(self, frame: pd.DataFrame) -> Bools:
        column = self.feature.column(frame)
        texts = [value for value in self.values if isinstance(value, str)]
        numbers = [value for value in self.values if isinstance(value, float)]
        if pd.api.types.is_numeric_dtype(column):
            numbers += [self._as_number(text, column) for text in texts]
            texts = []
        matches = np.isin(self.feature.numbers(frame), numbers) if numbers else np.zeros(len(frame), dtype=bool)
        if texts:
            matches |= self._matches_text(column, texts)
        if None in self.values:
            matches |= (as_text(column) == "").to_numpy()
        return matches

    def _as_number(self, text: str, column: pd.Series) -> float:
        number = parse_number(text)
        if number is None and column.notna().any():
            raise PolicyError(
                f"{shown(self.feature.name)} holds numbers, so it never equals {shown(text)}. Compare it with a number."
            )
        return np.nan if number is None else number

    def _matches_text(self, column: pd.Series, texts: list[str]) -> Bools:
        if not isinstance(column.dtype, pd.CategoricalDtype):
            if len(column) == 1 and isinstance(only := column.iloc[0], str):  # a fast path for live decisions
                return np.array([only.strip() in texts])
            return as_text(column).isin(texts).to_numpy()
        # Categories list every value that the column can take, so any other is likely a typo.
        known = as_text(column.cat.categories.to_series()).tolist()
        for text in set(texts).difference(known):
            message = f"The rule looks for {shown(text)}, but {shown(self.feature.name)} never has that value."
            warn(Code.UNSEEN_VALUE, f"{message} {choices(text, known)}", (self.feature.name, text))
        return np.append(np.isin(known, texts), False)[column.cat.codes.to_numpy()]

    def text(self, negated: bool) -> str:
        """Return its text, or the text of its negation."""
        negator = "not " if negated else ""
        if self.values == (None,):
            return f"{self.feature} is {negator}None"
        if len(self.values) == 1:
            return f"{self.feature} {'!=' if negated else '=='} {_literal(self.values[0])}"
        return f"{self.feature} {negator}in [{', '.join(map(_literal, self.values))}]"

    def __str__(self) -> str:
        return self.text(negated=False)


@dataclass(frozen=True)
class Contains:
    """A test for a phrase in a feature's text. As in Python, case matters. It is false where the text is missing."""

    feature: Feature
    phrase: str
    place: str = "in"  # or "startswith" or "endswith"

    def holds(self, frame: pd.DataFrame) -> Bools:
        column = self.feature.column(frame)
        if len(column) == 1:  # a fast path for live decisions
            text = cell_text(column.iloc[0])
            return np.array([self.phrase in text if self.place == "in" else getattr(text, self.place)(self.phrase)])
        codes, texts = coded_texts(column)
        search = partial(texts.str.contains, regex=False) if self.place == "in" else getattr(texts.str, self.place)
        return np.asarray(search(self.phrase), dtype=bool)[codes]

    def text(self, negated: bool) -> str:
        """Return its text, or the text of its negation."""
        negator = "not " if negated else ""
        if self.place == "in":
            return f"{self.phrase!r} {negator}in {self.feature}"
        return f"{negator}{self.feature}.{self.place}({self.phrase!r})"

    def __str__(self) -> str:
        return self.text(negated=False)


@dataclass(frozen=True)
class Same:
    """A test that two features are equal, as in `tool == last_tool`."""

    feature: Feature
    other: Feature

    def holds(self, frame: pd.DataFrame) -> Bools:
        ours, theirs = as_text(self.feature.column(frame)), as_text(self.other.column(frame))
        if any(pd.api.types.is_numeric_dtype(side.column(frame)) for side in (self.feature, self.other)):
            return self.feature.numbers(frame) == self.other.numbers(frame)
        return ((ours == theirs) & (ours != "")).to_numpy()

    def __str__(self) -> str:
        return f"{self.feature} == {self.other}"


@dataclass(frozen=True)
class Flag:
    """A feature by itself, which is true where it is present and not 0."""

    feature: Feature

    def holds(self, frame: pd.DataFrame) -> Bools:
        return np.nan_to_num(self.feature.numbers(frame)) != 0

    def __str__(self) -> str:
        return str(self.feature)


@dataclass(frozen=True)
class Not:
    """The exact opposite of a condition, including where a value is missing."""

    inner: "Condition"

    def holds(self, frame: pd.DataFrame) -> Bools:
        return ~self.inner.holds(frame)

    def __str__(self) -> str:
        if isinstance(self.inner, (OneOf, Contains)):
            return self.inner.text(negated=True)
        return f"not {self.inner}" if isinstance(self.inner, Flag) else f"not ({self.inner})"


@dataclass(frozen=True)
class Junction:
    """Conditions that are joined by `and` or by `or`."""

    word: str  # "and" or "or"
    parts: tuple["Condition", ...]

    def holds(self, frame: pd.DataFrame) -> Bools:
        combine = np.logical_and if self.word == "and" else np.logical_or
        return combine.reduce([part.holds(frame) for part in self.parts])

    def __str__(self) -> str:
        return f" {self.word} ".join(f"({part})" if isinstance(part, Junction) else str(part) for part in self.parts)


Condition = Constant | Order | OneOf | Contains | Same | Flag | Not | Junction
Cases = tuple[tuple[Condition, int], ...]  # (condition, arm) pairs; the first condition that holds gives the arm


def negation(condition: Condition) -> Condition:
    """Return the opposite condition, without a double negative."""
    if isinstance(condition, Constant):
        return Constant(not condition.value)
    return condition.inner if isinstance(condition, Not) else Not(condition)


def joined(word: str, *conditions: Condition) -> Condition:
    """Join the conditions with `word`, "and" or "or", dropping redundant constants and nesting."""
    decisive = Constant(word == "or")
    parts = [
        part
        for condition in conditions
        for part in (condition.parts if isinstance(condition, Junction) and condition.word == word else [condition])
        if part != negation(decisive)
    ]
    if decisive in parts or not parts:
        return decisive if parts else negation(decisive)
    return parts[0] if len(parts) == 1 else Junction(word, tuple(parts))


def features_of(condition: Condition) -> set[str]:
    """Return the names of the features that the condition reads."""
    if isinstance(condition, Junction):
        return {name for part in condition.parts for name in features_of(part)}
    if isinstance(condition, Not):
        return features_of(condition.inner)
    return {field.name for field in vars(condition).values() if isinstance(field, Feature)}


def _literal(value: Any) -> str:
    """Return a value or a feature as a rule spells it. Whole numbers have no decimal point."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    return str(value) if isinstance(value, Feature) else repr(value)
