"""What a tool's JSON Schema declares about each place in its arguments."""

from functools import cached_property
from typing import Any

from tailrace.server.text.request import Json

TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
MOST_OPTIONS = 256  # the event loop reads these, so a schema with more alternatives counts as saying nothing


def type_of(value: Any) -> str:
    return TYPES.get(type(value), "object")


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def follow(root: Json, reference: Any) -> Any:
    """What a `$ref` within the schema points to, or None."""
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    target: Any = root
    for step in reference.split("/")[1:]:
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def fixed_values(schema: Json) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else listed(schema["enum"]) if "enum" in schema else None


def own_types(schema: Json) -> set[str]:
    if "type" in schema:
        named = {name for name in listed(schema["type"]) if isinstance(name, str)}
        return named | {"null"} if schema.get("nullable") is True else named
    if (values := fixed_values(schema)) is not None:
        return set(map(type_of, values))
    return {kind for kind, keyword in (("object", "properties"), ("array", "items")) if keyword in schema}


def required_keys(schema: Json) -> set[str]:
    return {key for key in listed(schema.get("required")) if isinstance(key, str)}


class Declared:
    """A value at this place fits one of `schemas`. Schemas come from users, so any part may be nonsense."""

    def __init__(self, root: Json, schemas: list[Any]):
        self._root, self._schemas = root, schemas
        self._members: dict[str, Declared] = {}

    @classmethod
    def by(cls, schema: Json) -> "Declared":
        return cls(schema, [schema])

    @cached_property
    def options(self) -> list[Json]:
        """The alternatives, with references followed. Empty if one of them allows any type."""
        options, waiting, seen = [], self._schemas[::-1], set[int]()
        while waiting:
            schema = waiting.pop()
            if not isinstance(schema, dict) or len(seen) + len(waiting) > MOST_OPTIONS:
                return []
            if id(schema) in seen:
                continue
            seen.add(id(schema))
            if own_types(schema):
                options.append(schema)
            elif "$ref" in schema:
                waiting.append(follow(self._root, schema["$ref"]))
            else:
                alternatives = schema.get("anyOf") or schema.get("oneOf") or listed(schema.get("allOf"))[:1]
                waiting += listed(alternatives)[::-1]
        return options

    @cached_property
    def types(self) -> set[str]:
        """Empty if any will do."""
        types = {name for option in self.options for name in own_types(option)}
        return types | {"integer"} if "number" in types else types

    def allows(self, kind: str) -> bool:
        return not self.types or kind in self.types

    @cached_property
    def keys(self) -> list[str]:
        return [key for option in self._of_type("object") for key in self._properties(option)]

    def member(self, key: str) -> "Declared":
        if key not in self._members:
            options = self._of_type("object")
            named = [self._properties(option)[key] for option in options if key in self._properties(option)]
            others = [
                "patternProperties" in option or option.get("additionalProperties") for option in options
            ]
            if not named:  # not kept, since a model can make up any number of keys
                return Declared(self._root, others)
            self._members[key] = Declared(self._root, named)
        return self._members[key]

    @cached_property
    def item(self) -> "Declared":
        return Declared(
            self._root, ["prefixItems" in option or option.get("items") for option in self._of_type("array")]
        )

    def _of_type(self, kind: str) -> list[Json]:
        return [option for option in self.options if kind in own_types(option)]

    def _properties(self, option: Json) -> Json:
        return properties if isinstance(properties := option.get("properties"), dict) else {}


UNDECLARED = Declared({}, [])
