"""Turns tool arguments that are not written in JSON into JSON, as they stream."""

import json
from typing import Any

from pydantic_core import from_json

from tailrace.server.text.request import Json
from tailrace.server.text.scanner import Reading, Scanner, Sink

GEMMA_QUOTE = '<|"|>'
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
PARAMETER_ENDS = ("\n</parameter>", "</parameter>")


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def literal(text: str) -> str:
    """The JSON value that `text` spells, or else `text` as a string."""
    word = PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        from_json(word, allow_inf_nan=False)
    except ValueError:
        return quote(text)
    return word


def copy_string(scanner: Scanner, sink: Sink, *ends: str) -> Reading[None]:
    sink('"')
    yield from scanner.copy_through(lambda text: sink(quote(text)[1:-1]), *ends)
    sink('"')


def declared_types(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    options = schema.get("anyOf") or schema.get("oneOf")
    if isinstance(options, list):
        return [kind for option in options for kind in declared_types(option)]
    return kinds if isinstance(kinds := schema.get("type"), list) else [kinds]


def copy_xml(scanner: Scanner, sink: Sink, schema: Json) -> Reading[None]:
    """Reads `<parameter=KEY>` elements. Their values are bare, so the schema must tell strings apart."""
    properties = schema.get("properties")
    sink("{")
    separator = ""
    while (yield from scanner.accept("<parameter=")):
        key = yield from scanner.read_until(">")
        scanner.take(1)
        if (yield from scanner.peek(skip="")) == "\n":
            scanner.take(1)
        sink(f"{separator}{quote(key)}: ")
        separator = ", "
        kinds = declared_types(properties.get(key)) if isinstance(properties, dict) else []
        if kinds == ["string"]:
            yield from copy_string(scanner, sink, *PARAMETER_ENDS)
            continue
        text = yield from scanner.read_until(*PARAMETER_ENDS)
        yield from scanner.accept("</parameter>")
        optional_string = "string" in kinds and all(kind in ("string", "null") for kind in kinds)
        sink(quote(text) if optional_string and literal(text) != "null" else literal(text))
    sink("}")


def copy_gemma(scanner: Scanner, sink: Sink) -> Reading[None]:
    """Reads an object with bare keys and a control token for quotes. Plain JSON passes through."""
    depth = 0
    while True:
        character = yield from scanner.peek()
        if character in "{}[],:":
            sink(scanner.take(1))
            depth += (character in "{[") - (character in "}]")
            if not depth:
                return
        elif character == '"':
            yield from scanner.copy_json(sink)
        elif (yield from scanner.accept(GEMMA_QUOTE)):
            yield from copy_string(scanner, sink, GEMMA_QUOTE)
        else:
            word = yield from scanner.read_until(*"}],:")
            sink(quote(word.strip()) if scanner.text[0] == ":" else literal(word))
