"""Seeded, varied JSON Schemas."""

LEAVES = [
    {"type": "boolean"},
    {"type": "null"},
    {"type": "integer"},
    {"type": "number"},
    {"type": "string"},
    {"type": ["string", "null"]},
    {"const": {"a": [1, "é\n"]}},
    {"enum": ["red", 'say "no"', 3, None]},
    {"type": "integer", "minimum": -17, "exclusiveMaximum": 230},
    {"type": "integer", "multipleOf": 7, "minimum": 1, "maximum": 999},
    {"type": "number", "minimum": 0.25, "maximum": 0.75},
    {"type": "string", "minLength": 2, "maxLength": 5},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{1,3}$"},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "uuid"},
    {"type": "string", "format": "ipv4"},
    {"oneOf": [{"type": "boolean"}, {"type": "string"}]},
    {"allOf": [{"type": "integer", "minimum": 3}, {"maximum": 9}]},
    {"$ref": "#/$defs/list"},
]
HARD = {
    "uniqueItems": {"type": "array", "items": {"type": "boolean"}, "uniqueItems": True},
    "not": {"type": "string", "not": {"const": ""}},
    "contains": {"type": "array", "contains": {"const": 1}},
    "if": {"type": "integer", "if": {"minimum": 5}, "then": {"multipleOf": 5}},
    "oneOf": {"oneOf": [{"type": "integer"}, {"type": "number"}]},
    "format": {"type": "string", "format": "postcode"},
    "dependentRequired": {"type": "object", "dependentRequired": {"a": ["b"]}},
}
LINKED_LIST = {
    "type": "object",
    "properties": {"next": {"$ref": "#/$defs/list"}},
    "additionalProperties": False,
}


def random_schema(chance):
    """Returns the schema, and the keywords in it that a grammar may be unable to enforce."""
    hard = set()

    def build(depth):
        if chance.random() < 0.03:
            hard.add(keyword := chance.choice(list(HARD)))
            return HARD[keyword]
        if depth == 0 or chance.random() < 0.2:
            return chance.choice(LEAVES)
        shape = chance.choice(["object", "object", "map", "array", "tuple", "union"])
        inner = [build(depth - 1) for _ in range(1 if shape in ("map", "array") else chance.randint(1, 3))]
        if shape == "object":
            names = chance.sample(["id", "first name", "é", 'a"b', "type"], len(inner))
            properties = dict(zip(names, inner, strict=True))
            return {
                "type": "object",
                "properties": properties,
                "required": names[:2],
                "additionalProperties": False,
            }
        return {
            "map": {"type": "object", "additionalProperties": inner[0]},
            "array": {"type": "array", "items": inner[0], "minItems": chance.randint(0, 2), "maxItems": 3},
            "tuple": {"type": "array", "prefixItems": inner, "items": False, "minItems": len(inner)},
            "union": {"anyOf": inner},
        }[shape]

    return build(3) | {"$defs": {"list": LINKED_LIST}}, hard
