"""Every operation of the CPU and Triton back ends, against the reference, on ragged and odd shapes."""

from dataclasses import replace

import pytest
import torch

from tailrace.kernels.interface import (
    PAGE_SIZE,
    Activation,
    DeltaNet,
    Experts,
    Norm,
    SamplingBatch,
)
from tests.kernels.backends import DTYPES, TOLERANCE, assert_near, kernels_for
from tests.kernels.operands import ACTIVATIONS, attention_layer, matrix, ragged_batch, sliced


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda activation: activation.kind)
def test_linear(both, dtype, activation):
    x, weight = sliced(27, 75) * 2, matrix(86, 75)
    assert_near(*both(lambda k: k.linear(x, k.pack([weight], activation)), dtype), TOLERANCE[dtype])


@pytest.mark.parametrize("rows", [1, 2, 5, 12, 13, 300])
def test_linear_row_counts(both, rows):
    x, weight = sliced(rows, 130), matrix(33, 130)._replace(bias=None)
    assert_near(*both(lambda k: k.linear(x, k.pack([weight]), float32=True)))


@pytest.mark.parametrize("quantization", ["int8", "int4"])
@pytest.mark.parametrize(("rows", "activation"), [(1, ACTIVATIONS[0]), (19, ACTIVATIONS[1])])
def test_quantized_linear(both, quantization, rows, activation):
    x, weight = sliced(rows, 150), matrix(70, 150)
    # A back end may round the activations to 8 bits; the reference does not.
    assert_near(*both(lambda k: k.linear(x, k.pack([weight], activation, quantization))), 1.5e-2)


@pytest.mark.parametrize("dtype", DTYPES)
def test_embed(both, dtype):
    table, ids = matrix(70, 45)._replace(bias=None), torch.tensor([69, 0, 33, 33, 31], dtype=torch.int32)
    assert_near(*both(lambda k: k.embed(k.pack([table]), ids, 1.5), dtype))


def test_take_join_and_add(both):
    x, y, rows = sliced(9, 37), sliced(9, 37), torch.tensor([8, 0, 8], dtype=torch.int32)
    assert torch.equal(*both(lambda k: k.take(x, rows)))
    assert torch.equal(*both(lambda k: k.join([x, y[:, :5], x])))
    assert_near(*both(lambda k: k.add(x, y, 0.5, -3.0)))


@pytest.mark.parametrize("columns", [1, 37])
@pytest.mark.parametrize("kind", ["identity", "sigmoid", "gelu_tanh"])
def test_gate(both, columns, kind):
    x, gate = sliced(9, 37), sliced(9, columns) * 40
    assert_near(*both(lambda k: k.gate(x, gate, Activation(kind))))


@pytest.mark.parametrize("centered", [False, True])
def test_norms(both, centered):
    x, update = sliced(19, 75) + 2, sliced(19, 75)
    norm = Norm(torch.randn(75), 1e-2, torch.randn(75) if centered else None, centered)

    def add_norm(kernels):
        residual = x.clone()
        return torch.stack([kernels.add_norm(residual, update, norm, 0.7), residual])

    assert_near(*both(add_norm))
    assert_near(*both(lambda k: k.add_norm(x.clone(), None, norm)))
    assert_near(*both(lambda k: k.norm(x, Norm(norm.weight[:25], 1e-6, centered=centered))))


@pytest.mark.parametrize(
    ("dtype", "shape", "options"),
    [
        (torch.float32, (3, 3, 10), {}),
        (torch.float32, (6, 2, 80), {"rotated": 20, "normed": True, "soft_cap": 2.0}),
        (torch.float32, (5, 1, 32), {"rotated": 32, "window": 45, "sinks": True}),
        (torch.float16, (2, 1, 96), {"rotated": 96, "window": 7}),
        (torch.bfloat16, (15, 5, 64), {"rotated": 64}),
        (torch.bfloat16, (14, 1, 512), {"rotated": 128, "window": 270}),
    ],
)
def test_attention(both, dtype, shape, options):
    layer = attention_layer(*shape, **options)
    pages = (torch.randperm(16) + 1).tolist()
    # The second sequence shares nine pages with the first, which fills them in the same step.
    tables = [pages[:10], [*pages[:9], pages[10]], pages[11:14], pages[14:15]]
    steps = [
        [(0, 301), (9 * PAGE_SIZE, 291), (0, 31), (0, 1)],
        [(301, 302), (291, 292), (31, 32), (1, 2)],
        [(302, 305), (292, 293), (32, 69), (2, 3)],
    ]
    batches = [ragged_batch(spans, tables, padding=2) for spans in steps]
    inputs = [
        sliced(len(batch.tokens), (layer.heads + 2 * layer.kv_heads) * layer.head_size) for batch in batches
    ]

    def run(kernels):
        cache = kernels.new_cache(layer, 17).fill_(torch.nan)
        results = [
            kernels.attention(qkv, layer, cache, batch) for qkv, batch in zip(inputs, batches, strict=True)
        ]
        queries = inputs[-1][:, : layer.heads * layer.head_size] * 0.5
        results.append(kernels.attention(queries, replace(layer, stores=False), cache, batches[-1]))
        return torch.cat([result[:-2] for result in results])

    assert_near(*both(run, dtype), TOLERANCE[dtype])


@pytest.mark.parametrize("rise", [15.0, 30.0, 95.0, -95.0])  # float32 overflows at exp(89)
def test_attention_to_scores_that_change_steeply_along_the_context(both, rise):
    layer, length = attention_layer(2, 1, 32), 530
    qkv, batch = torch.randn(length, 4, 32), ragged_batch([(0, length)], [list(range(1, 20))])
    qkv[:, :2, 0] = 1 / layer.scale
    qkv[:, 2, 0] = torch.arange(length) // 270 * rise  # added to each score

    def run(kernels):
        return kernels.attention(qkv.flatten(1), layer, kernels.new_cache(layer, 20), batch)

    assert_near(*both(run, torch.float32), TOLERANCE[torch.float32])


@pytest.mark.parametrize(("rows", "renormalize"), [(1, True), (23, False)])
@pytest.mark.parametrize("storage", ["float", "int8"])
def test_experts(both, rows, renormalize, storage):
    quantization = "int8" if storage == "int8" else None
    up, down = [matrix(64, 96) for _ in range(5)], [matrix(45, 32) for _ in range(5)]
    x, logits, scales = sliced(rows, 96), sliced(rows, 5), None if renormalize else torch.rand(5)

    def run(kernels):
        packed = (
            kernels.pack(up, ACTIVATIONS[1], quantization, 5),
            kernels.pack(down, quantization=quantization, count=5),
        )
        return kernels.experts(x, logits, Experts(*packed, 5, 2, renormalize, scales))

    assert_near(*both(run), 3e-2 if quantization else TOLERANCE[torch.float32])


def test_delta_net(both):
    channels = 2 * 2 * 12 + 4 * 21
    layer = DeltaNet(2, 4, 12, 21, torch.randn(4, channels), torch.rand(4), torch.randn(4), group=1)
    steps = [[(0, 32), (0, 2)], [(32, 33), (2, 3)], [(33, 36), (3, 34)]]
    batches = [ragged_batch(spans, [[3, 1], [2, 4]], padding=1) for spans in steps]
    inputs = [sliced(len(batch.tokens), channels + 8) for batch in batches]

    def run(kernels):
        state = kernels.new_state(layer, 5).fill_(torch.nan)
        pairs = zip(inputs, batches, strict=True)
        return torch.cat([kernels.delta_net(x, layer, state, batch)[:-1] for x, batch in pairs])

    assert_near(*both(run))


def sampling_batch(settings, width, allowed=None):
    temperature, top_k, top_p, min_p = torch.tensor(settings).T.contiguous()
    keys = torch.randint(-(2**62), 2**62, (len(settings),)) * 2
    limits = torch.full((len(settings),), width - 5, dtype=torch.int32)
    return SamplingBatch(temperature, top_k.int(), top_p, min_p, keys, limits, allowed)


@pytest.mark.parametrize("masked", [False, True])
def test_sample(both, masked):
    settings = [
        (0, 0, 1, 0),
        (1, 0, 1, 0),
        (1e-4, 0, 1, 0),
        (2, 1, 1, 0),
        (1.5, 40, 1, 0),
        (3, 900, 1, 0),
        (3, 5000, 1, 0),
        (2, 0, 0.5, 0),
        (2, 0, 1e-6, 0),
        (2, 0, 1, 0.3),
        (2, 0, 1, 1),
        (2, 30, 0.7, 0.1),
    ] * 3
    logits = sliced(len(settings), 1003) * 3
    logits[::2] = logits[::2].round()  # ties
    logits[:, -5:] = 50  # past the limit
    logits[:, 7] = -torch.inf
    allowed = torch.randint(-(2**31), 2**31, (len(settings), 32), dtype=torch.int32) if masked else None
    batch, before = sampling_batch(settings, 1003, allowed), logits.clone()
    assert torch.equal(*both(lambda k: k.sample(logits, batch)))
    assert torch.equal(logits, before)


def test_sample_stays_in_the_vocabulary_on_nan(both):
    batch = sampling_batch([(0, 0, 1, 0), (1, 0, 1, 0), (1, 5, 0.5, 0.1)], 100)
    tokens, _ = both(lambda k: k.sample(torch.full((3, 100), torch.nan), batch))
    assert all(0 <= token < 100 for token in tokens)


def test_samples_follow_the_distribution():
    torch.manual_seed(0)
    logits, draws = torch.randn(25), 20000
    batch = sampling_batch([(0.8, 0, 1, 0)] * draws, 25)
    counts = kernels_for("cpu", torch.float32).sample(logits.expand(draws, 25), batch).bincount()
    expected = (logits[:20] / 0.8).softmax(0) * draws
    assert ((counts - expected) ** 2 / expected).sum() < 44  # chi-squared, 19 degrees of freedom, p = 0.001


@pytest.mark.parametrize("top", [0, 1, 20])
def test_score(both, top):
    logits, tokens = (sliced(4, 1003) * 6).round(), torch.tensor([0, 1002, 5, 5], dtype=torch.int32)
    actual, expected = both(lambda k: k.score(logits, tokens, top))
    torch.testing.assert_close(tuple(actual), tuple(expected))
