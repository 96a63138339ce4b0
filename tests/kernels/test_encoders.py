"""Attention without a cache, cross attention, position bias, pooling and a recording's named rows."""

from dataclasses import replace
from typing import get_args

import pytest
import torch

from tailrace.kernels.interface import Activation, Norm, Pooling
from tailrace.kernels.reference import ReferenceKernels
from tests.kernels.backends import TOLERANCE, assert_near, kernels_for
from tests.kernels.operands import CPU, attention_layer, matrix, ragged_batch, sliced


def texts(lengths, padding=0):
    return ragged_batch([(0, length) for length in lengths], [[0]], padding)


def projections(layer, batch):
    return sliced(len(batch.tokens), (layer.heads + 2 * layer.kv_heads) * layer.head_size)


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


def test_the_reference_is_torchs_attention():
    layer = attention_layer(2, 2, 8, mask="bidirectional", window=4, position_bias=torch.randn(2, 5))
    qkv, offsets = sliced(9, 48), torch.arange(9) - torch.arange(9)[:, None]
    added = layer.position_bias[:, offsets.clamp(-2, 2) + 2].masked_fill(offsets.abs() > 3, -torch.inf)
    heads = qkv.unflatten(1, (3, 2, 8)).permute(1, 2, 0, 3)
    expected = torch.nn.functional.scaled_dot_product_attention(*heads, added).transpose(0, 1).flatten(1)
    assert_near(ReferenceKernels(CPU, torch.float32).attention(qkv, layer, None, texts([9])), expected)


@pytest.mark.parametrize(
    ("dtype", "shape", "options", "reach"),
    [
        (torch.float32, (2, 2, 32), {}, 0),
        (torch.float32, (2, 2, 10), {}, 21),
        (torch.float32, (2, 1, 80), {"rotated": 20, "normed": True, "soft_cap": 2.0, "window": 20}, 3),
        (torch.float32, (2, 1, 32), {"rotated": 32, "mask": "causal", "window": 45, "sinks": True}, 0),
        (torch.float16, (1, 1, 64), {"rotated": 64, "window": 65}, 0),
        (torch.bfloat16, (3, 3, 32), {}, 0),
        (torch.bfloat16, (4, 2, 72), {"rotated": 72, "mask": "causal"}, 128),
    ],
)
def test_attention_over_whole_texts(both, dtype, shape, options, reach):
    bias = torch.randn(shape[0], 2 * reach + 1) if reach else None
    layer = attention_layer(*shape, position_bias=bias, **{"mask": "bidirectional"} | options)
    batch = texts([5, 291, 1, 32, 33], padding=2)
    qkv = projections(layer, batch)
    assert_near(*both(lambda k: k.attention(qkv, layer, None, batch)[:-2], dtype), TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("backend", "dtype"), [("cpu", torch.float32), ("cpu", torch.bfloat16), ("triton", torch.float16)]
)
def test_a_text_has_the_same_bits_among_any_others(backend, dtype):
    kernels, batch = kernels_for(backend, dtype), texts([45, 270, 70, 7], padding=1)
    layer = attention_layer(2, 1, 32, mask="bidirectional", position_bias=torch.randn(2, 41))
    qkv = projections(layer, batch)
    qkv[:45] = qkv[315:385] = torch.nan
    together = kernels.attention(qkv, layer, None, batch)
    pooled = kernels.pool(together, "mean", batch.starts[:-1], batch.starts[1:])
    for index, start, end in (1, 45, 315), (3, 385, 392):
        alone = kernels.attention(qkv[start:end], layer, None, texts([end - start]))
        assert torch.equal(alone, together[start:end])
        assert torch.equal(kernels.pool(alone, "mean", integers(0), integers(end - start))[0], pooled[index])


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_cross_attention(both, dtype):
    """The first and the last sequence read the same pages, as the choices of one request do."""
    layer = attention_layer(4, 2, 24, mask="cross", stores=False)
    tables = [[*range(1, 11)], [11], [13, 12], [*range(1, 11)]]
    encoded = ragged_batch([(0, 300), (0, 1), (0, 37)], tables[:3], padding=1)
    batch = ragged_batch([(4, 5), (40, 41), (0, 50), (0, 3)], tables, padding=1)
    batch = replace(batch, source_lengths=integers(300, 1, 37, 300, 0))
    kv, queries = sliced(len(encoded.tokens), 96), sliced(len(batch.tokens), 96)

    def run(kernels):
        cache = kernels.new_cache(layer, 14).fill_(torch.nan)
        kernels.store(kv, layer, cache, encoded)
        return kernels.attention(queries, layer, cache, batch)[:-1]

    assert_near(*both(run, dtype), TOLERANCE[dtype])


def test_position_bias_over_a_cache(both):
    layer = replace(attention_layer(4, 2, 16, position_bias=torch.randn(4, 101)), scale=1.0)
    tables = [[*range(1, 11)], [11]]
    batches = [ragged_batch(spans, tables) for spans in ([(0, 290), (0, 3)], [(290, 291), (3, 6)])]
    inputs = [projections(layer, batch) for batch in batches]

    def run(kernels):
        cache = kernels.new_cache(layer, 12).fill_(torch.nan)
        steps = zip(inputs, batches, strict=True)
        return torch.cat([kernels.attention(qkv, layer, cache, batch) for qkv, batch in steps])

    assert_near(*both(run))


@pytest.mark.parametrize("pooling", get_args(Pooling))
def test_pooling(both, pooling):
    x, starts, ends = sliced(90, 37) - 3, integers(0, 3, 75, 90), integers(1, 75, 90, 90)
    actual, expected = both(lambda k: k.pool(x, pooling, starts, ends))
    assert_near(actual, expected)
    assert actual.dtype == torch.float32 and not actual[-1].any()


def test_tanh(both):
    x, weight = sliced(5, 40) * 3, matrix(33, 40)
    assert_near(*both(lambda k: k.linear(x, k.pack([weight], Activation("tanh")))))


def test_a_norm_of_a_sum_can_stay_unrounded(both):
    x, update, norm = sliced(5, 40), sliced(5, 40), Norm(torch.randn(40), 1e-5)
    assert_near(*both(lambda k: k.add_norm(x.clone(), update, norm, float32=True), torch.float16))


def test_a_recording_goes_on_with_the_named_rows():
    kernels, x, named, seen = kernels_for("cpu", torch.float32), sliced(9, 20), integers(6, 2, 0, 0), []

    def step():
        doubled = kernels.add(x, x)
        kernels.on_host(doubled, lambda live: seen.append(len(live)))
        out = kernels.add(kernels.take(doubled, named), kernels.take(x, named))
        kernels.on_host(out, lambda live: seen.append(len(live)))
        return out

    replay = kernels.record(step)
    assert_near(replay(7, 2)[:2], 3 * x[[6, 2]])
    replay(5, 0)
    assert seen == [7, 2, 5]


@pytest.mark.parametrize("rise", [15.0, 30.0, 95.0, -95.0])  # float32 overflows at exp(89)
def test_scores_far_from_a_rows_own(both, rise):
    layer = attention_layer(1, 1, 16, mask="bidirectional")
    qkv = torch.randn(40, 3, 16).round()  # so that the scores are exact
    qkv[:, 0, 0], qkv[:, 1, 0] = 1 / layer.scale, torch.arange(40) // 20 * rise  # added to each score
    assert_near(*both(lambda k: k.attention(qkv.flatten(1), layer, None, texts([40]))))
