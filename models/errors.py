"""The one error that loading raises."""

from pathlib import Path


class CheckpointError(Exception):
    """The model cannot be served. The message is one sentence for the user."""


def brief(error: BaseException) -> str:
    """The first sentence of a library's message, to end one of ours with."""
    return " ".join(str(error).split()).split(". ")[0].rstrip(".") or type(error).__name__


def damaged(file: Path) -> CheckpointError:
    size = file.stat().st_size
    return CheckpointError(f"{file} ({size} bytes) is truncated or damaged; download it again.")
