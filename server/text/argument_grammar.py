"""The grammar of a call's arguments, in the syntax that the model was trained on."""

import json
import re
from contextlib import suppress
from typing import Any

from tailrace.server.text.enforcing import NOTES, is_plain_object, json_grammar
from tailrace.server.text.escaping import escaped_grammar
from tailrace.server.text.lark import Lark, one_of
from tailrace.server.text.markup import ArgumentSyntax
from tailrace.server.text.request import Json
from tailrace.server.text.schemas import Declared, fixed_values, follow, own_types, required_keys, type_of

MOST_MEMBERS = 64  # the rule for an object grows with their square
DEEPEST = 8
KEY = r"/[\w.$-]+/"
OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')


class Inexpressible(Exception):
    """The syntax has no way to bind a value so. JSON has, and the parser reads that in any call."""


class ArgumentGrammar:
    def __init__(self, lark: Lark, syntax: ArgumentSyntax):
        self._lark, self._syntax = lark, syntax
        self._root: Json = {}
        self._lenient = False
        self._targets: dict[int, str] = {}  # rules, by the identity of their schema

    def anything(self) -> str:
        lark, syntax = self._lark, self._syntax
        if syntax.kind == "json":
            return lark.embed(json_grammar({"type": "object"}))
        values = [
            self._free_text(),
            f"{lark.literal(syntax.value.start)} any_value {lark.literal(syntax.value.end)}",
        ]
        member = lark.define("any_member", f"{lark.literal(syntax.before_key)} {KEY} {one_of(values)}")
        members = lark.define("any_object", self._enclosed(self._repeated(member), *syntax.brackets))
        nested = [members, self._enclosed(self._repeated(one_of([self._string(), "any_value"])), "[", "]")]
        lark.define(
            "any_value", one_of([lark.embed(json_grammar({})), *nested * (syntax.kind == "bare_keys")])
        )
        return members

    def fitting(self, schema: Json, lenient: bool) -> str:
        self._root, self._lenient = schema, lenient
        try:
            if self._syntax.kind == "json" or OTHER_REFERENCE.search(json.dumps(schema)):
                raise Inexpressible
            return self._object(schema, 0)
        except Inexpressible:
            return self._as_json(self._lark.embed(json_grammar(schema, lenient)))

    def following(self, grammar: str) -> str:
        """The only argument is `input`, a string that follows a Lark grammar."""
        lark, syntax = self._lark, self._syntax
        text = lark.embed({"lark_grammar": escaped_grammar(grammar) if self._escapes else grammar})
        key = '"input"' if syntax.kind == "json" else "input"
        start, end = (
            lark.literal(syntax.before_key + key + syntax.string.start),
            lark.literal(syntax.string.end),
        )
        return self._enclosed(f"{start} {text} {end}", *syntax.brackets)

    @property
    def _escapes(self) -> bool:
        return self._syntax.kind in ("json", "python")

    def _as_json(self, rule: str) -> str:
        return self._enclosed(rule, "(", ")") if self._syntax.kind == "python" else rule

    def _enclosed(self, rule: str, start: str, end: str) -> str:
        return f"{self._lark.literal(start)} {rule} {self._lark.literal(end)}"

    def _repeated(self, rule: str) -> str:
        return f"({rule} ({self._lark.literal(self._syntax.separator)} {rule})*)?"

    def _string(self) -> str:
        """Between quotes that are control tokens."""
        quote = self._syntax.string.end
        return (
            f"{self._lark.literal(quote)} {self._lark.text_through(quote)}"
            if self._syntax.kind == "bare_keys"
            else "any_value"
        )

    def _free_text(self) -> str:
        """From behind a key."""
        lark, (start, end) = self._lark, self._syntax.string
        if self._escapes:
            return f"{lark.literal(self._syntax.value.start)} {lark.embed(json_grammar({'type': 'string'}))}"
        space = lark.literal(end.removeprefix(end.rstrip()))
        return f"{lark.literal(start)} {lark.text_through(end.rstrip())} {space}"

    def _object(self, schema: Json, depth: int) -> str:
        lark, syntax = self._lark, self._syntax
        if not is_plain_object(schema):
            raise Inexpressible
        properties, required = schema["properties"], required_keys(schema)
        if len(properties) > MOST_MEMBERS or not all(re.fullmatch(KEY[1:-1], key) for key in properties):
            raise Inexpressible
        keys = sorted(properties, key=str.lower) if syntax.sorts_keys else list(properties)
        members = [
            lark.name(
                "member", f"{lark.literal(syntax.before_key + key)} {self._member(properties[key], depth)}"
            )
            for key in keys
        ]
        later = [
            f"({lark.literal(syntax.separator)} {member}){'' if key in required else '?'}"
            for key, member in zip(keys, members, strict=True)
        ]
        first_required = next((place for place, key in enumerate(keys) if key in required), len(keys))
        starts = [
            " ".join([member, *later[place + 1 :]])
            for place, member in enumerate(members[: first_required + 1])
        ]
        return self._enclosed(one_of(starts) + "?" * (not required) if starts else "", *syntax.brackets)

    def _member(self, schema: Any, depth: int) -> str:
        """From behind the key."""
        lark, syntax = self._lark, self._syntax
        declared = Declared(self._root, [schema])
        if syntax.kind == "bare_keys":
            return self._enclosed(self._value(schema, depth), *syntax.value)
        if self._escapes or not declared.allows("string"):
            return self._enclosed(self._json(schema), *syntax.value)
        if not self._is_plain(schema) or declared.types - {"string", "null"}:
            if self._lenient:
                return self._free_text()
            raise Inexpressible
        if None in (fixed := [self._strings(option) for option in declared.options]) or not fixed:
            return self._free_text()
        texts = [lark.literal(text) or '""' for values in fixed for text in values or ()]
        return self._enclosed(one_of(texts), *syntax.string)

    def _strings(self, option: Json) -> list[str] | None:
        """How the values of a plain string or null are written. None is any text."""
        values = fixed_values(option) or ([None] if own_types(option) == {"null"} else None)
        return values and ["null" if value is None else str(value) for value in values]

    def _is_plain(self, schema: Any, depth: int = 0) -> bool:
        """It says no more than which types or values there may be."""
        if not isinstance(schema, dict) or depth > DEEPEST:
            return schema is True
        said = schema.keys() - NOTES
        if said == {"anyOf"} and isinstance(schema["anyOf"], list):
            return all(self._is_plain(option, depth + 1) for option in schema["anyOf"])
        if said == {"$ref"}:
            return self._is_plain(follow(self._root, schema["$ref"]), depth + 1)
        values = fixed_values(schema) or []
        return said <= {"type", "enum", "const"} and {type_of(value) for value in values} <= own_types(schema)

    def _value(self, schema: Any, depth: int) -> str:
        """With bare keys, and control tokens for quotes. Whatever they cannot bind is written in JSON."""
        lark, quote = self._lark, self._syntax.string.end
        declared = Declared(self._root, [schema])
        if self._is_plain(schema) and declared.types and declared.types <= {"string", "null"}:
            options = ['"null"'] * ("null" in declared.types)
            for option in declared.options:
                if values := fixed_values(option):
                    options += [lark.literal(quote + value + quote) for value in values if value is not None]
                elif "string" in own_types(option):
                    options.append(self._string())
            return one_of(options)
        if isinstance(schema, dict) and schema.keys() - NOTES == {"$ref"}:
            return self._referred(schema, depth)
        if isinstance(schema, dict) and depth < DEEPEST:
            if schema.get("type") == "array" and schema.keys() - NOTES == {"type", "items"}:
                item = lark.name("item", self._value(schema["items"], depth + 1))
                return self._enclosed(self._repeated(item), "[", "]")
            if schema.get("type") == "object":
                with suppress(Inexpressible):
                    return self._object(schema, depth + 1)
        return self._json(schema)

    def _referred(self, schema: Json, depth: int) -> str:
        """One rule for each target, which may then refer to itself."""
        if (target := follow(self._root, schema["$ref"])) is None or depth >= DEEPEST:
            return self._json(schema)
        if id(target) not in self._targets:
            name = self._targets[id(target)] = f"target{len(self._targets)}"
            self._lark.define(name, self._value(target, depth + 1))
        return self._targets[id(target)]

    def _json(self, schema: Any) -> str:
        shared = {key: self._root[key] for key in ("$defs", "definitions") if key in self._root}
        schema = {"allOf": [schema]} | (shared if '"$ref"' in json.dumps(schema) else {})
        return self._lark.embed(json_grammar(schema, self._lenient))
