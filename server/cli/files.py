"""Text files that commands are given."""

from pathlib import Path

import typer


def read_text(path: Path) -> str:
    """The same text whatever the file's line endings, byte-order mark and surrounding blank lines."""
    try:
        return path.read_text(encoding="utf-8-sig").strip()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise typer.BadParameter(f"line {line} of {path} is not UTF-8; save the file as UTF-8.") from error
