"""Real weights, at default settings, stay close to transformers in float32."""

import pytest

from benchmarks.quality import float32_logprobs, measure, prose_tokens
from tailrace.models.hub import download
from tailrace.server.messages import EngineConfig


@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_kl_divergence_over_prose(name):
    folder = download(name)
    tokens = prose_tokens(folder, 1000)
    assert len(tokens) == 1000
    assert measure(EngineConfig(str(folder)), tokens, float32_logprobs(folder, tokens)).kl <= 0.002
