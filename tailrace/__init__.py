"""An inference server for language models."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tailrace.server.llm import LLM

__all__ = ["LLM"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command and the engine's process start without the front end.
    if name != "LLM":
        raise AttributeError(f"module 'tailrace' has no attribute {name!r}")
    from tailrace.server.llm import LLM

    return LLM
