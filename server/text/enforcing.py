"""Makes JSON Schemas into ones that llguidance can enforce to the end."""

import json
import re
from collections.abc import Callable
from typing import Any

import regex
from llguidance import regex_to_lark

from tailrace.server.text.request import Json
from tailrace.server.text.schemas import TYPES, Declared, required_keys

# White space is fixed, since a model that may write any amount of it sometimes never stops.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
NOTES = {"title", "description", "default", "examples", "$schema", "$comment", "$defs", "definitions"}
LOOKS_AROUND = re.compile(r"\(\?<?[=!]|\\[1-9bB]")
MATCH_SECONDS = 0.05

Compiles = Callable[[Json], bool]


def json_grammar(schema: Json, lenient: bool = False) -> Json:
    return {"json_schema": schema | {"x-guidance": JSON_STYLE | {"lenient": lenient}}}


def rewrite(schema: Any, change: Callable[[Json], Json]) -> Any:
    if isinstance(schema, list):
        return [rewrite(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return change(
        {key: value if key in ("const", "enum") else rewrite(value, change) for key, value in schema.items()}
    )


def closed(parameters: Json) -> Json:
    """A tool gets no arguments but those it declares, unless its schema says more than that."""
    schema: Json = {"type": "object"} | (parameters or {"properties": {}})
    return schema | {"additionalProperties": False} if is_plain_object(schema) else schema


def is_plain_object(schema: Json) -> bool:
    """It lists its members, and says no more about them than which are required."""
    properties = schema.get("properties")
    return (
        schema.keys() <= NOTES | {"type", "properties", "required", "additionalProperties"}
        and schema.get("additionalProperties", False) is False
        and isinstance(properties, dict)
        and required_keys(schema) <= properties.keys()
    )


def without_look_arounds(schema: Json) -> Json:
    """llguidance's lenient mode skips the keywords that it lacks, but not such patterns."""

    def change(part: Json) -> Json:
        unfit = isinstance(pattern := part.get("pattern"), str) and LOOKS_AROUND.search(pattern)
        return {key: value for key, value in part.items() if key != "pattern"} if unfit else part

    return rewrite(schema, change)


def outline(schema: Json) -> Json:
    """Only the arguments' names and types, and which are required."""
    declared, required = Declared.by(schema), required_keys(schema)
    types = {key: sorted(declared.member(key).types & {*TYPES.values(), "object"}) for key in declared.keys}
    properties = {key: {"type": names} if names else {} for key, names in types.items()}
    needed = [key for key in properties if key in required]
    return closed({"properties": properties, "required": needed}) if properties else {"type": "object"}


def without_dead_ends(schema: Json, compiles: Compiles) -> Json:
    """A pattern that matches only declared keys would let a model begin one more key, and then find none."""

    def change(part: Json) -> Json:
        properties, patterns = part.get("properties"), part.get("patternProperties")
        if not (properties and isinstance(properties, dict) and isinstance(patterns, dict)):
            return part
        others = " | ".join(json.dumps(key, ensure_ascii=False) for key in properties)
        for pattern, value in patterns.items():
            if not (pattern.startswith("^") and pattern.endswith("$")):
                continue
            matching = f"/{regex_to_lark(pattern)}/"
            if compiles(keys(f"{matching} & ~({others})")) or not compiles(keys(matching)):
                continue
            properties = {
                key: {"allOf": [own, value]} if regex.search(pattern, key, timeout=MATCH_SECONDS) else own
                for key, own in properties.items()
            }
            patterns = {other: rest for other, rest in patterns.items() if other != pattern}
        return part | {"properties": properties, "patternProperties": patterns}

    return rewrite(schema, change)


def keys(terminal: str) -> Json:
    return {"lark_grammar": f"start: KEY\nKEY: {terminal}"}
