import pytest

from tailrace import LLM
from tests.cli.commands import tiny_chat_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def llm(model):
    with LLM(model, speculation="off") as llm:
        yield llm
