import socket

import pytest

from tests.cli.commands import tiny_chat_model


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return tiny_chat_model(tmp_path_factory.mktemp("model"), context=4096)


@pytest.fixture(scope="module")
def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
