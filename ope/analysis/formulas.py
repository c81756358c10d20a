"""Model formulas such as "risk + tool * write".

formulaic would evaluate a factor such as `log(risk)` as Python code. So this module computes every factor itself and
gives it a generated name. formulaic sees only those names and the operators, and a formula cannot run code.
"""

import re
from collections.abc import Callable

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats
from ope.errors import LogError, shown
from ope.log.model import Log

MAX_CHARACTERS = 2000
MAX_PRODUCTS = 6
MAX_TERMS = 200

_NAME = r"(?:`[^`]+`|[^\W\d][\w.]*)"
_TOKEN = re.compile(
    rf"""\s*(?P<factor>(?P<function>C|log|sqrt)\(\s*(?P<argument>{_NAME})\s*\)
        | I\(\s*(?P<base>{_NAME})\s*(?:\*\*|\^)\s*(?P<power>[2-9])\s*\)
        | (?P<name>{_NAME})(?![\w.]|\s*\())
    | \s*(?P<operator>\*(?!\*)|[-+:()]|[01](?![\w.]))""",
    re.VERBOSE,
)
_FUNCTIONS: dict[str, Callable[[Floats], Floats]] = {"log": np.log, "sqrt": np.sqrt}
_GRAMMAR = "Use feature names, + - : * and brackets, and C(x), log(x), sqrt(x) or I(x**2)."


def columns_named(formula: str | None, log: Log) -> set[str]:
    """Return the log's columns that a formula reads."""
    return {_column(token, log) for token in _tokens(formula or "1") if token["factor"]}


def design_matrix(formula: str | None, log: Log, rows: Bools) -> pd.DataFrame:
    """Return a formula's design matrix on the rows in a mask, shape [selected rows, terms].

    The columns are named after the terms. There is an intercept unless the formula removes it, and a formula of None
    gives only the intercept.
    """
    from formulaic import model_matrix
    from formulaic.errors import FormulaicError

    text = formula or "1"
    aliases: dict[str, str] = {}
    data = pd.DataFrame(index=range(rows.sum()))
    pieces = []
    for token in _tokens(text):
        if token["factor"]:
            alias = aliases.setdefault(token["factor"].replace("`", ""), f"factor{len(aliases)}")
            data[alias] = _factor(token, log, rows)
        pieces.append(alias if token["factor"] else token["operator"])
    try:
        terms = _parse(" ".join(pieces), data)
        matrix = pd.DataFrame(model_matrix(terms, data, context={}), dtype=float)
    except FormulaicError:
        raise LogError(f"The formula {shown(text)} is not well formed. {_GRAMMAR}") from None
    if matrix.shape[1] == 0:
        raise LogError(f"The formula {shown(text)} has no terms. Keep the intercept or name a feature.")
    labels = {alias: label for label, alias in aliases.items()}
    return matrix.rename(columns=lambda term: re.sub(r"(?<![^:])factor\d+", lambda m: labels.get(m[0], m[0]), term))


def control_matrix(formula: str | None, log: Log, rows: Bools) -> Floats:
    """Return orthogonal columns that span a formula's terms, for a regression whose coefficients are not reported."""
    matrix = design_matrix(formula, log, rows).to_numpy()
    return orthogonalize(matrix[:, independent_columns(matrix)])[0]


def orthogonalize(matrix: Floats) -> tuple[Floats, Floats]:
    """Return (Q, R) with matrix = Q R, where the columns of Q are orthogonal and have a mean square of 1.

    A column such as seconds since 1970 differs from the intercept only in its ninth digit. Normal equations would
    square that ratio, and lose the difference.
    """
    q, r = np.linalg.qr(matrix)
    return q * len(matrix) ** 0.5, r / len(matrix) ** 0.5


def independent_columns(matrix: Floats, tolerance: float = 1e-12) -> list[int]:
    """Return the indices of the columns that are not linear combinations of earlier ones."""
    kept: list[int] = []
    norms = np.linalg.norm(matrix, axis=0)
    # R has the same dependencies among its columns as the matrix, and far fewer rows.
    r = np.asarray(np.linalg.qr(matrix / np.where(norms > 0, norms, 1), mode="r"))
    for k in range(matrix.shape[1]):
        if np.linalg.matrix_rank(r[:, [*kept, k]], tol=tolerance) > len(kept):
            kept.append(k)
    return kept


def _tokens(formula: str) -> list[re.Match[str]]:
    """Split a formula into factors and operators. Raises a `LogError` at anything else."""
    if len(formula) > MAX_CHARACTERS or formula.replace("**", "").count("*") > MAX_PRODUCTS:
        raise LogError(f"A formula may have {MAX_CHARACTERS:,} characters and {MAX_PRODUCTS} '*' at most. Shorten it.")
    text, position = formula.strip().removeprefix("~"), 0
    tokens = []
    while position < len(text):
        token = _TOKEN.match(text, position)
        if token is None:
            raise LogError(
                f"The formula {shown(formula)} cannot be read from {shown(text[position:].strip())}. {_GRAMMAR}"
            )
        tokens.append(token)
        position = token.end()
    return tokens


def _parse(formula: str, data: pd.DataFrame) -> object:
    """Return formulaic's parse of a formula of generated names. Raises a `LogError` if it has too many terms."""
    from formulaic import Formula

    # A product of bracketed sums grows exponentially, so limit its size before formulaic expands it.
    expanded_size = np.prod([group.count("+") + 1.0 for group in re.findall(r"\([^()]*\)", formula)])
    parsed = Formula(formula) if expanded_size <= MAX_TERMS else None
    levels = {name: max(data[name].nunique() - 1, 1) for name in data.select_dtypes("category")}
    if parsed is None or sum(np.prod([levels.get(f.expr, 1.0) for f in term.factors]) for term in parsed) > MAX_TERMS:
        raise LogError(f"The formula makes more than {MAX_TERMS} terms. Use fewer features, or ones with fewer values.")
    return parsed


def _column(token: re.Match[str], log: Log) -> str:
    """Return the log's column that a factor reads."""
    return log.readable((token["argument"] or token["base"] or token["name"]).strip("`"))


def _factor(token: re.Match[str], log: Log, rows: Bools) -> pd.Series:
    """Return a factor's values, as numbers or categories, shape [selected rows]. None of them may be missing."""
    name = _column(token, log)
    column = log.rows[name][rows].reset_index(drop=True)
    is_text = isinstance(column.dtype, pd.CategoricalDtype)
    if token["function"] == "C" or (is_text and token["name"]):
        values = column.astype("category").cat.remove_unused_categories()
        values = values if is_text else values.cat.rename_categories(lambda number: f"{number:.15g}")
    elif is_text:
        raise LogError(f"{log.source}: {shown(token['factor'])} needs numbers, but {shown(name)} holds text.")
    else:
        with np.errstate(all="ignore"):
            numbers = _FUNCTIONS.get(token["function"], np.asarray)(column.to_numpy(dtype=float))
            numbers = numbers ** int(token["power"] or 1)
        values = pd.Series(np.where(np.isfinite(numbers), numbers, np.nan))
    if values.isna().any():
        first = log.rows[rows].iloc[int(np.argmax(values.isna()))]
        raise LogError(
            f"{log.source}, episode {shown(first['episode'])}, step {first['step']}: {shown(token['factor'])} is "
            f"missing or undefined ({values.isna().sum():,} randomized rows). Fill it in, or leave it out."
        )
    return values
