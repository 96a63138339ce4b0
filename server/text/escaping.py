"""Turns the Lark grammar of a text into that of the same text within a JSON string."""

import json
import re
from graphlib import CycleError, TopologicalSorter

import regex

SPECIALS = '"\\\n\r\t'
LARK_PARTS = re.compile(
    r'(?P<comment>//.*|\#.*)|"(?P<string>(?:\\.|[^"\\])*)"|/(?P<pattern>(?:\\.|[^/\\\n])+)/(?P<flags>[a-z]*)'
    r"|^[ \t]*%import\s+common\.(?P<name>LF|CR|NEWLINE|ESCAPED_STRING)\b(?:\s*->\s*(?P<alias>\w+))?",
    re.MULTILINE,
)
RULE_PARTS = re.compile(
    rf"{LARK_PARTS.pattern}|^[ \t]*%.*|(?P<label>->\s*\w+)"
    r"|(?:^[ \t]*[?!])?\b(?P<rule>_?[a-z]\w*)(?P<defines>\s*:)?",
    re.MULTILINE,
)
COMMON = {"LF": r"\n", "CR": r"\r", "NEWLINE": r"(\r?\n)+", "ESCAPED_STRING": r'"([^"\\]|\\.)*"'}
# The syntax around single characters, and then one character or class.
REGEX_PARTS = re.compile(
    r"\(\?(?:P?<\w+>|[a-zA-Z-]*:?)|\{[\d,]+\}|[()|*+?^$]|\\[AbBz]"
    r"|(?P<atom>\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]\\])*\]|\\[pPxu]\{\w+\}|\\x\w\w|\\u\w{4}|\\[pP]\w|\\.|.)",
    re.DOTALL,
)


def escaped_pattern(pattern: str, flags: str = "") -> str:
    dot_is_all = "s" in flags or re.search(r"\(\?[a-z]*s", pattern)

    def escape(part: re.Match[str]) -> str:
        if not (atom := part["atom"]):
            return part[0]
        atom = ("[\\s\\S]" if dot_is_all else "[^\\n]") if atom == "." else atom
        test = re.sub(r"\\[xu]\{(\w+)\}", lambda code: f"\\U{code[1]:0>8}", atom)
        if not (specials := [character for character in SPECIALS if regex.fullmatch(test, character)]):
            return part[0]
        spellings = (json.dumps(character)[1:-1].replace("\\", "\\\\") for character in specials)
        return f'(?:[{atom}&&[^"\\\\\\x00-\\x1f]]|{"|".join(spellings)})'

    return REGEX_PARTS.sub(escape, pattern)


def as_one_terminal(lark: str) -> str:
    """All escapes start alike, and the lexer cannot go back, so `/.*/ LF` would never end as two lexemes.

    A grammar that is recursive, or has attributes or `%ignore`, stays as it is.
    """
    uses: dict[str, list[str]] = {}

    def rename(part: re.Match[str]) -> str:
        if not (rule := part["rule"]):
            return "" if part["label"] else part[0]
        if part["defines"]:
            uses[rule] = []
        elif uses:
            uses[next(reversed(uses))].append(rule)
        return f"RULE_{rule.upper()}{part['defines'] or ''}"

    terminals = RULE_PARTS.sub(rename, lark)
    try:
        names = set(TopologicalSorter(uses).static_order())
    except CycleError:
        return lark
    return lark if "%ignore" in lark or names != uses.keys() else f"start: RULE_START\n{terminals}"


def escaped_grammar(lark: str) -> str:
    """Raises ValueError."""

    def escape(part: re.Match[str]) -> str:
        if part["string"] is not None:
            text = json.loads(part[0], strict=False)
            return json.dumps(json.dumps(text, ensure_ascii=False)[1:-1], ensure_ascii=False)
        if part["pattern"]:
            return f"/{escaped_pattern(part['pattern'], part['flags'])}/{part['flags']}"
        if part["name"]:
            return f"{part['alias'] or part['name']}: /{escaped_pattern(COMMON[part['name']])}/"
        return part[0]

    if "%json" in lark:
        raise ValueError("%json is not supported in a tool's grammar")
    try:
        return as_one_terminal(LARK_PARTS.sub(escape, lark))
    except regex.error as error:
        raise ValueError(str(error)) from error
