"""--lora-modules, from the command line to the replies of a real model."""

import json
import shlex

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tailrace.models.hub import download
from tailrace.server.messages import EngineError
from tailrace.server.service.lora_modules import parse_modules
from tests.adapters import KINDS, make_adapter
from tests.checkpoints import model_logprobs
from tests.cli.test_flags import keep_the_tests_log, parse  # noqa: F401
from tests.servers import running_server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The mill's wheel turns all day, and the water leaves it by the tailrace. " * 3


def test_vllms_forms():
    stated = json.dumps({"name": "c", "path": "x=y/c", "base_model_name": "m"})
    flags = parse(
        f"m --enable-lora --max-loras 4 --lora-modules a=one b=~/t=o {shlex.quote(stated)} --port 1"
    )
    assert parse_modules(flags["lora_modules"]) == {"a": "one", "b": "~/t=o", "c": "x=y/c"}


@pytest.mark.parametrize(
    "modules",
    [["folder"], ["a="], ["=b"], ['{"name": "a"}'], ['{"name": 1, "path": "b"}'], ["a=b", "a=c"], ["m=b"]],
)
def test_what_names_no_adapter_of_its_own(modules):
    with pytest.raises(EngineError, match="--lora-modules"):
        parse_modules(modules, taken=["m"])


def test_a_request_names_its_adapter(tmp_path):
    folder = download(MODEL)
    base = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens, expected = AutoTokenizer.from_pretrained(folder).encode(TEXT), {}
    for name in (MODEL, *KINDS):
        model = make_adapter(base, tmp_path / name, strength=0.02, **KINDS[name]) if name in KINDS else base
        expected[name] = model_logprobs(model, tokens[:-1])[range(len(tokens) - 1), tokens[1:]].tolist()
    del base, model
    modules = [f"{name}={tmp_path / name}" for name in KINDS]
    flags = "--dtype=float32", "--speculation=off", "--max-model-len=256", "--lora-modules", *modules
    scoring = {"prompt": tokens, "max_tokens": 0, "echo": True, "logprobs": 0}
    with running_server(MODEL, *flags) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        assert [card.id for card in client.models.list()] == list(expected)
        for name, logprobs in expected.items():
            reply = client.completions.create(model=name, **scoring)
            assert reply.model == name
            assert reply.choices[0].logprobs.token_logprobs[1:] == pytest.approx(logprobs, abs=1e-3)
            assert name == MODEL or logprobs != pytest.approx(expected[MODEL], abs=1e-2)
            chat = client.chat.completions.create(
                model=name, messages=[{"role": "user", "content": TEXT}], max_tokens=1
            )
            assert chat.usage.prompt_tokens_details.cached_tokens == 0
        tagged = client.completions.create(model=f"{name}:latest", **scoring)  # as Ollama's clients name it
        assert tagged.choices == reply.choices
        with pytest.raises(openai.NotFoundError):
            client.completions.create(model=str(tmp_path / "usual"), prompt="a")
