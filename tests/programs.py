"""The one way for a test to need a program that pip does not install."""

import os
import shutil

import pytest


def missing(reason):
    """Skips the test; or fails it under `.ci/run`, which installs everything and must leave nothing out."""
    if os.environ.get("TAILRACE_NO_SKIPS"):
        pytest.fail(f"{reason}, and .ci/run should have installed it", pytrace=False)
    pytest.skip(reason)


def program(name):
    """The path of a program. Call it in the test or fixture that runs the program."""
    return shutil.which(name) or missing(f"needs `{name}` on PATH")
