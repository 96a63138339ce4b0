"""Real English that needs no download: the paragraphs of the running Python's own documentation."""

import ast
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

_PHRASE = 7  # words; a paragraph that repeats an earlier phrase would flatter n-gram speculation


def prose(characters: int = 400_000) -> str:
    """About that many characters of running text, without code, tables or repeated phrases."""
    kept = []
    seen: set[tuple[str, ...]] = set()
    for paragraph in _paragraphs():
        words = paragraph.lower().split()
        phrases = {tuple(words[i : i + _PHRASE]) for i in range(len(words) - _PHRASE + 1)}
        if _is_sentences(paragraph) and seen.isdisjoint(phrases):
            seen |= phrases
            kept.append(paragraph)
            characters -= len(paragraph)
            if characters <= 0:
                break
    return "\n\n".join(kept)


def _paragraphs() -> Iterator[str]:
    for document in _documents():
        for paragraph in document.split("\n\n"):
            yield " ".join(paragraph.replace("*", "").replace('"', "").split())


def _documents() -> Iterator[str]:
    """The language reference, then the standard library's docstrings. Nothing is imported to read them."""
    yield from topics.values()
    library = Path(sysconfig.get_path("stdlib"))
    packages = ("asyncio", "email", "http", "importlib", "logging", "unittest", "urllib")
    for folder in (library, *(library / package for package in packages)):
        for module in sorted(folder.glob("*.py")):
            for node in ast.walk(ast.parse(module.read_bytes())):
                if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                    yield ast.get_docstring(node) or ""


def _is_sentences(paragraph: str) -> bool:
    plain = sum(character.isalpha() or character in " ,." for character in paragraph)
    long = len(paragraph) >= 100
    return long and paragraph[0].isupper() and paragraph[-1] in ".)" and plain > 0.96 * len(paragraph)
