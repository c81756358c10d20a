"""Parsing a rule's text into conditions. Python's parser reads the text, but the text is never executed."""

import ast
import re
import warnings
from itertools import pairwise

from ope.arms import MAX_ARMS, Arm
from ope.errors import PolicyError, shown
from ope.files.names import normalised
from ope.log.columns import has_role
from policies.rules.conditions import (
    WORDS,
    Condition,
    Constant,
    Contains,
    Feature,
    Flag,
    Junction,
    Length,
    Not,
    OneOf,
    Order,
    Same,
    joined,
)

MAX_CHARACTERS, MAX_DEPTH = 200_000, 40

_TOKEN = re.compile(
    r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|`(?P<quoted>[^`]+)`|(?P<word>\b(AND|OR|NOT|IN)\b)|(?P<space>\s+)|(?P<hash>\#)"""
)
_SIGNS: dict[type, str] = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
_QUOTED_PREFIX = "_quoted_feature_"
_GRAMMAR = (
    "A rule compares features with ==, !=, <, <=, >, >=, in [...] or is None, looks in text with in, startswith or "
    "endswith, and joins these with and, or and not, as in: kind in ['a', 'b'] or (size >= 2 and 'rm ' in command)."
)
_ARMS = (
    f"To choose among arms, numbered 0 to {MAX_ARMS - 1}, write: 2 if size > 9 else 1 if size > 3 else 0. "
    "Put a name in quotes: 'large' if size > 9 else 'small'."
)


def parse(text: str) -> list[tuple[Condition, Arm]]:
    """Return the rule's (condition, arm) pairs. Raises `PolicyError` if the text is not a rule."""
    try:
        return _Parser(text).parse()
    except PolicyError as cause:
        raise PolicyError(f"The rule {shown(text, 120)} is refused: {cause}") from None


def parse_condition(text: str) -> Condition:
    """Parse a rule that must be a single condition, with no choice among arms."""
    (condition, arm), *choices = parse(text)
    if choices or arm != 1:
        raise PolicyError(f"{shown(text)} chooses among arms. Write a condition alone.")
    return condition


def _is_text(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def _arm(node: ast.expr) -> Arm:
    if isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.strip():
        return node.value.strip()
    if not (isinstance(node, ast.Constant) and type(node.value) is int and node.value < MAX_ARMS):
        raise PolicyError(
            f"an arm's number or quoted name must come before each `if`, and after the last `else`. {_ARMS}"
        )
    return node.value


class _Parser:
    """Converts the few kinds of Python syntax that rules allow, and refuses every other kind."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.quoted: dict[str, str] = {}  # maps a placeholder identifier to the name that was in backticks

    def parse(self) -> list[tuple[Condition, Arm]]:
        if len(self.text) > MAX_CHARACTERS:
            raise PolicyError(f"it is over the limit of {MAX_CHARACTERS:,} characters. Shorten it.")
        source = _TOKEN.sub(self._as_python, self.text).strip()
        try:
            with warnings.catch_warnings(action="ignore"):  # Python warns of unknown escapes, which are kept as typed.
                tree = ast.parse(source, mode="eval")
        except (RecursionError, MemoryError):
            raise PolicyError(f"it is nested more than {MAX_DEPTH} deep. Flatten it.") from None
        except (SyntaxError, ValueError) as cause:
            hint = "Write == to compare. " if re.search(r"(?<![=!<>])=(?!=)", source) else ""
            hint += f"{_ARMS} " if re.search(r"\bif\b", source) else ""
            raise PolicyError(f"{getattr(cause, 'msg', cause)}. {hint}{_GRAMMAR}") from None
        node, cases = tree.body, []
        if not (isinstance(node, ast.IfExp) or _is_text(node)):
            return [(self._condition(node, depth=0), 1)]
        while isinstance(node, ast.IfExp):
            cases.append((self._condition(node.test, depth=0), _arm(node.body)))
            node = node.orelse
        return [*cases, (Constant(True), _arm(node))]

    def _as_python(self, token: re.Match[str]) -> str:
        """Rewrite one token as Python: a name in backticks, a line break, or AND, OR, NOT or IN in capitals."""
        if token["hash"]:
            raise PolicyError("it has a # outside quotation marks. Quote the text that holds it.")
        if token["quoted"]:
            alias = f"{_QUOTED_PREFIX}{len(self.quoted)}"
            self.quoted[alias] = token["quoted"]
            return f" {alias} "
        return " " if token["space"] else token[0].lower() if token["word"] else token[0]

    def _condition(self, node: ast.expr, depth: int) -> Condition:
        if depth > MAX_DEPTH:
            raise PolicyError(f"it is nested more than {MAX_DEPTH} deep. Flatten it.")
        match node:
            case ast.BoolOp(op=op, values=values):
                word = "and" if isinstance(op, ast.And) else "or"
                return Junction(word, tuple(self._condition(value, depth + 1) for value in values))
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return Not(self._condition(operand, depth + 1))
            case ast.Compare(left=left, ops=ops, comparators=rest):
                links = [self._comparison(a, op, b) for op, (a, b) in zip(ops, pairwise([left, *rest]), strict=True)]
                return links[0] if len(links) == 1 else Junction("and", tuple(links))
            case ast.Call(
                func=ast.Attribute(value=ast.Name(id=name), attr="startswith" | "endswith" as place),
                args=[argument],
                keywords=[],
            ):
                phrases = argument.elts if isinstance(argument, ast.Tuple) else [argument]
                return joined("or", *(self._contains(self._feature(name), phrase, place) for phrase in phrases))
            case ast.Name(id=name) if name in WORDS:
                return Constant(WORDS[name])
            case ast.Constant(value=bool(value)):
                return Constant(value)
            case ast.Name(id=name):
                return Flag(self._feature(name))
        raise PolicyError(f"part of it is not a condition. {_GRAMMAR}")

    def _comparison(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> Condition:
        ours = self._operand(left)
        positive: Condition
        if isinstance(op, (ast.In, ast.NotIn)) and _is_text(left) and isinstance(right, ast.Name):
            positive = self._contains(self._feature(right.id), left, "in")
        elif isinstance(op, (ast.In, ast.NotIn)):
            items = right.elts if isinstance(right, (ast.List, ast.Tuple, ast.Set)) else None
            values = [self._operand(item) for item in items or []]
            literals = tuple(value for value in values if not isinstance(value, Feature))
            if not isinstance(ours, Feature) or items is None or len(literals) < len(values):
                raise PolicyError(
                    "`in` needs a feature and a list of numbers or quoted text, as in kind in ['a', 'b']. Or else it "
                    "needs quoted text and a feature, as in 'rm ' in command."
                )
            positive = OneOf(ours, literals)
        else:
            theirs, sign = self._operand(right), _SIGNS.get(type(op))
            if not isinstance(ours, Feature):
                ours, theirs, sign = theirs, ours, sign and _MIRRORED[sign]
            if not isinstance(ours, Feature):
                raise PolicyError(
                    "a comparison names no feature. Leave feature names unquoted, or put them in `backticks`."
                )
            if sign:
                if not isinstance(theirs, (float, Feature)):
                    raise PolicyError(f"{sign} needs a number, not {shown(theirs)}. Use == or in for text.")
                return Order(ours, sign, theirs)
            positive = Same(ours, theirs) if isinstance(theirs, Feature) else OneOf(ours, (theirs,))
        if any(isinstance(side, Length) for side in vars(positive).values()):
            raise PolicyError("a length is compared with <, <=, > or >=, as in len(prompt) > 500.")
        return Not(positive) if isinstance(op, (ast.NotIn, ast.NotEq, ast.IsNot)) else positive

    def _contains(self, feature: Feature, phrase: ast.expr, place: str) -> Contains:
        if not (isinstance(phrase, ast.Constant) and isinstance(phrase.value, str) and phrase.value):
            raise PolicyError(f"`{place}` needs some quoted text to look for in {feature}.")
        return Contains(feature, phrase.value, place)

    def _operand(self, node: ast.expr) -> Feature | float | str | None:
        match node:
            case ast.Name(id="true" | "false" as word):
                return float(WORDS[word])
            case ast.Name(id=name):
                return self._feature(name)
            case ast.Call(func=ast.Name(id="len"), args=[ast.Name(id=name)], keywords=[]):
                return Length(self._feature(name).name)
            case ast.Constant(value=str() | None as value):
                return value
            case ast.Constant(value=int(number) | float(number)) if abs(number) < 1e308:
                return float(number)
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(number) | float(number))) if number < 1e308:
                return -float(number)
        raise PolicyError(f"it compares something other than a feature, a number or quoted text. {_GRAMMAR}")

    def _feature(self, name: str) -> Feature:
        name = self.quoted.get(name, name)
        if has_role(name) and normalised(name) != "step":
            raise PolicyError(
                f"{shown(name)} is part of the trial's record, not something a router knows before it decides. "
                "Use only features and step."
            )
        return Feature(name)
