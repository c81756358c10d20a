"""Finding a model's JSON answer in its text in linear time, whether or not the endpoint enforced a schema."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

_START = re.compile(r"""(?:\[\s*+)?\{\s*+(?:["']|\w++\s*+:)""")  # A brace in prose starts nothing.
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+"?|[{}\[\]]', re.DOTALL)


@dataclass(frozen=True)
class Form:
    """The JSON object that a model is asked for.

    Attributes:
        key: The property that holds the answer itself.
        properties: The JSON schema of each property.
        lenient: The answers that lead to less scrutiny of a call, which text planted in a request would ask for.
        note: What a model must know about the schema. Local servers enforce a schema without showing it.
    """

    key: str
    properties: dict[str, Any]
    lenient: tuple[str, ...]
    note: str = ""

    @property
    def response_format(self) -> dict[str, Any]:
        """The request's parameter. A strict schema must require every property and allow no others."""
        schema = {
            "type": "object",
            "properties": self.properties,
            "required": list(self.properties),
            "additionalProperties": False,
        }
        return {"type": "json_schema", "json_schema": {"name": self.key, "strict": True, "schema": schema}}

    def read(self, text: str, material: str) -> dict[str, Any]:
        """Return the answer in a reply about `material`, with a lower-case word under `key`.

        A lenient answer that the material also contains may be a quotation, so it counts only as the whole reply.
        """
        whole = parse_json(text.strip().removeprefix("```json").strip("`"))
        if isinstance(whole, dict) and self.key in whole and whole.keys() <= self.properties.keys():
            answer = whole
        else:
            # Quotes and line breaks in the material are escaped, any number of times.
            words = re.findall(rf"{self.key}(?=(?:\\[nrt]|\W){{1,40}}+(\w{{1,20}}))", material.lower())
            answer = last_json_object(text, self.key, set(words) & set(self.lenient)) or {self.key: text}
        return answer | {self.key: _word(answer[self.key])}


def last_json_object(text: str, key: str, ignored: Collection[str] = ()) -> dict[str, Any] | None:
    """Return the last outermost JSON object that has this key, with a value that is not among `ignored`.

    Models add prose, code fences and corrections. A correction that cannot be read still withdraws what came before.
    """
    found = None
    for span in _outermost(text):
        value = parse_json(span)
        if isinstance(value, list) and len(value) == 1:
            value = value[0]
        if not isinstance(value, dict):
            found = None if key in span else found
        elif key in value and _word(value[key]) not in ignored:
            found = value
    return found


def parse_json(text: str) -> Any:
    """Return the value that the text spells, or None. Line breaks in strings are allowed, as models write them."""
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None


def _word(value: object) -> str:
    return str(value).strip(' \r\n."').lower()


def _outermost(text: str) -> Iterator[str]:
    """Yield each stretch of text from the start of an object, or a list of them, to its closing bracket or the end."""
    end = 0
    while start := _START.search(text, end):
        depth, end = 0, len(text)
        for token in _STRING_OR_BRACKET.finditer(text, start.start()):
            depth += {"{": 1, "[": 1, "}": -1, "]": -1}.get(token[0], 0)
            if depth == 0:
                end = token.end()
                break
        yield text[start.start() : end]
