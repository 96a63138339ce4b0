"""The one error that loading raises."""


class CheckpointError(Exception):
    """The model cannot be served. The message is one sentence for the user."""


def brief(error: BaseException) -> str:
    """A library's message on one line, to end a sentence with."""
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__
