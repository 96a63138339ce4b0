"""Which of a folder's or a repository's GGUF files make up the model that the user means."""

import re
from collections.abc import Collection

from tailrace.models.errors import CheckpointError

DEFAULT_TAG = "Q4_K_M"  # as in llama.cpp and Ollama
PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")
# Vision projectors, draft heads and the statistics that guided quantization lie beside the models.
COMPANION = re.compile(r"mmproj|(^|/)mtp-|imatrix(_\w+)?\.gguf$", re.IGNORECASE)


def parts(name: str) -> list[str]:
    """All files of a split model, given any one. Only the first holds the config and the tokenizer."""
    if not (match := PART.search(name)):
        return [name]
    return [PART.sub(f"-{part + 1:05}-of-{match[1]}", name) for part in range(max(int(match[1]), 1))]


def gguf_models(available: Collection[str]) -> list[str]:
    """The first file of each, the shortest name first."""
    files = [name for name in available if name.lower().endswith(".gguf")]
    models = [name for name in files if not COMPANION.search(name)] or files
    return sorted({parts(name)[0] for name in models}, key=lambda name: (len(name), name))


def choose(available: Collection[str], tag: str | None, source: str) -> list[str]:
    """The files of the model whose name holds `tag`, which is a type such as Q4_K_M, or a file's name."""
    models = gguf_models(available)
    if not models:
        raise CheckpointError(f"{source} has no GGUF file.")
    if tag and tag.endswith(".gguf") and tag in available:
        found = [tag]
    elif tag is None and len(models) == 1:
        found = models
    else:
        pattern = re.compile(rf"(^|[-._/]){re.escape(tag or DEFAULT_TAG)}($|[-./])", re.IGNORECASE)
        found = [name for name in models if pattern.search(name)]
    # Names that only add to the shortest are its variants, such as a split copy or "UD-Q4_K_M".
    if not found or any(not _words(found[0]) <= _words(name) for name in found):
        problem = "several GGUF files" if found or not tag else "no GGUF file"
        raise CheckpointError(
            f"{source} has {problem}{f' for {tag}' if tag else ''}; "
            f"write {source}:NAME with one of {', '.join(found or models)}."
        )
    if missing := [name for name in parts(found[0]) if name not in available]:
        raise CheckpointError(f"{source} lacks the file {missing[0]}, which is a part of the model.")
    return parts(found[0])


def _words(name: str) -> set[str]:
    return set(re.split(r"[-./]", name.lower()))
