import anthropic
import openai
import pytest

from tests.api.scripted import KEYS, scripted_server
from tests.checkpoints import tiny_checkpoint
from tests.servers import running_server
from tests.text.driving import CONTEXT
from tests.text.templates import TEMPLATES
from tests.text.vocabularies import save_tokenizer, tiny_tokenizer


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A random model with more logits than its tokenizer has tokens."""
    folder = tmp_path_factory.mktemp("model")
    sizes = {"vocab_size": tiny_tokenizer().size + 60, "max_position_embeddings": CONTEXT}
    tiny_checkpoint("llama", folder, eos_token_id=3, **sizes)
    return save_tokenizer(folder, template=TEMPLATES["hermes"])


@pytest.fixture(scope="session")
def shared_http(folder):
    with scripted_server(folder) as client:
        yield client


@pytest.fixture
def http(shared_http):
    shared_http.engine.say(" red fox")
    return shared_http


@pytest.fixture
def gpt(http):
    with openai.OpenAI(base_url=f"{http.base_url}/v1", api_key=KEYS[0], max_retries=0) as client:
        yield client


@pytest.fixture
def claude(http):
    with anthropic.Anthropic(base_url=str(http.base_url), api_key=KEYS[0], max_retries=0) as client:
        yield client


@pytest.fixture(scope="session")
def tiny_server(folder):
    with running_server(folder, "--served_model_name=tiny", "--speculation=ngram") as server:
        yield server
