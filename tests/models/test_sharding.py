"""Ranks that each hold a shard compute what one whole model does. Threads stand in for their processes."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch

from tailrace.models.sharding import Shard
from tailrace.server.engine.startup.budget import cache_groups
from tests.checkpoints import FAMILIES, reference_logprobs
from tests.models.harness import TOKENS, load, logprobs, refused


def assert_ranks_match(folder, size, reference_folder):
    barrier, partial_sums = Barrier(size, timeout=60), [None] * size

    def run(rank):
        def all_reduce(tensor):
            partial_sums[rank] = tensor.clone()
            barrier.wait()
            tensor.copy_(sum(partial_sums))
            barrier.wait()

        return logprobs(load(folder, shard=Shard(rank, size, all_reduce)))

    expected = reference_logprobs(reference_folder, TOKENS)
    with ThreadPoolExecutor(size) as pool:
        for result in pool.map(run, range(size)):
            torch.testing.assert_close(result, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_two_ranks(saved, family):
    assert_ranks_match(saved(family), 2, saved(family))


@pytest.mark.parametrize("family", ["llama3", "olmo2", "mixtral"])
def test_more_ranks_than_key_value_heads(saved, family):
    assert_ranks_match(saved(family), 4, saved(family))


@pytest.mark.parametrize("size", [2, 4])
def test_mxfp4_is_cut_between_groups_or_within_them(mxfp4, size):
    packed, plain = mxfp4
    assert_ranks_match(packed, size, plain)


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt_neox"])
def test_a_rank_holds_half_of_each_layer_and_its_cache(saved, family):
    def held(model):
        cut = (linear for part, linear in model.parameters.linears.items() if part.narrowest == "int4")
        weights = [weight for linear in cut for matrix in linear.bands for _, weight in matrix]
        return sum(weight.nbytes for weight in weights), cache_groups(model)[0].page_bytes

    whole, half = held(load(saved(family))), held(load(saved(family), shard=Shard(1, 2, print)))
    assert whole == (2 * half[0], 2 * half[1])


@pytest.mark.parametrize(
    ("family", "changes", "size", "what"),
    [
        ("llama", {}, 3, "4 attention heads"),
        ("llama", {"intermediate_size": 89}, 2, "89 feed-forward columns"),
        ("llama", {"num_attention_heads": 6, "num_key_value_heads": 3}, 2, "3 key-value heads"),
        ("qwen3_5", {}, 4, "2 DeltaNet key heads"),
    ],
)
def test_sizes_that_do_not_divide(edited, family, changes, size, what):
    with refused(f"--tensor-parallel-size {size} does not divide this model's {what}."):
        load(edited(family, **changes), dummy=True, shard=Shard(0, size, print))
