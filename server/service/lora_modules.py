"""The values of --lora-modules."""

import json
from collections.abc import Container, Iterable

from tailrace.server.messages import EngineError


def parse_modules(modules: Iterable[str], taken: Container[str] = ()) -> dict[str, str]:
    """Each adapter's folder or repository, by its name."""
    sources: dict[str, str] = {}
    for name, source in map(parse_module, modules):
        if name in sources or name in taken:
            raise EngineError(f"--lora-modules: the name {name} is already taken.")
        sources[name] = source
    return sources


def parse_module(text: str) -> tuple[str, str]:
    name, _, source = text.partition("=")
    if text.lstrip().startswith("{"):
        try:
            stated = json.loads(text)
            name, source = stated["name"], stated["path"]
        except (ValueError, KeyError):
            name = ""
    if not all(isinstance(part, str) and part.strip() for part in (name, source)):
        raise EngineError(f'--lora-modules takes NAME=PATH or {{"name": NAME, "path": PATH}}, not {text}.')
    return name.strip(), source.strip()
