"""Quantized safetensors: AWQ, GPTQ, compressed-tensors, FP8 and MXFP4.

Each format stores a matrix as several tensors. Here they become one entry, under the float matrix's name.
"""

import re
from collections.abc import Callable
from math import ceil, prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tailrace.kernels.interface.packed import Packed, Scales
from tailrace.models.errors import CheckpointError
from tailrace.models.formats import mxfp4
from tailrace.models.formats.bits import unpack
from tailrace.models.formats.stored import Entry, Index, StoredMatrix
from tailrace.models.storage import TensorFiles
from tailrace.models.weights import Weight

Json = dict[str, Any]
Parts = dict[str, Tensor]  # one matrix's tensors, by their roles

AWQ_NIBBLES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # where a word holds each of its eight outputs
BITS = (2, 3, 4, 5, 6, 8)
# Activations and the cache have a precision of our own, so their scales are not needed.
IDLE = re.compile(r"\.((input|output|activation|q|k|v|kv|prob)_scale(_ub)?|input_zero_point)$")
COMPRESSED = (
    "dense",
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
)


class StoredLayout(NamedTuple):
    """One way to store a matrix. Its tensors' names end in these ways; the first ending is the codes'."""

    endings: dict[str, str]  # by role
    types: tuple[torch.dtype, ...]  # that the codes may have
    read: Callable[[Parts, Json], StoredMatrix]
    name: str = ".weight"  # the float matrix's ending


def _groups(inputs: int, count: int, stated: int | None) -> int:
    """A group's size. A config may have exceptions, and shapes cannot tell it if the last group is short."""
    if stated and stated > 0 and ceil(inputs / stated) == count:
        return min(stated, inputs)
    _require(inputs % count == 0)
    return inputs // count


def _require(condition: object) -> None:
    if not condition:
        raise ValueError("its tensors' shapes do not agree")


def _integers(
    codes: Callable[[Index], np.ndarray],
    shape: tuple[int, int],
    bits: int,
    scales: Tensor,
    zeros: np.ndarray | None,
    config: Json,
    groups: Tensor | None = None,
) -> StoredMatrix:
    """Unsigned codes, with scales and zeros that are [outputs, groups]. Without zeros, they are symmetric."""
    _require(bits in BITS and len(scales) == shape[0] and (zeros is None or zeros.shape == scales.shape))
    group = _groups(shape[1], scales.shape[1], config.get("group_size"))
    order = None if groups is None else groups.numpy()
    if order is not None:
        _require(len(order) == shape[1] and 0 <= order.min() <= order.max() < scales.shape[1])

    def decode(rows: Index) -> Packed:
        zero = 2 ** (bits - 1) if zeros is None else torch.from_numpy(zeros[rows])
        return Packed(torch.from_numpy(codes(rows)), bits, group, Scales(scales[rows]), zero=zero)

    return StoredMatrix(shape, decode, groups=order)


def _awq(parts: Parts, config: Json) -> StoredMatrix:
    """A word holds eight outputs for one input."""
    by_input, scales = parts["codes"].numpy().view(np.uint8), parts["scales"].T
    outputs = np.arange(2 * by_input.shape[1])
    places = outputs // 8 * 8 + AWQ_NIBBLES[outputs % 8]

    def nibbles(data: np.ndarray, rows: Index) -> np.ndarray:
        return data.T[places[rows] // 2] >> (places[rows, None] % 2 * 4).astype(np.uint8) & 15

    zeros = nibbles(parts["zeros"].numpy().view(np.uint8), slice(None))
    return _integers(
        lambda rows: nibbles(by_input, rows), (len(outputs), len(by_input)), 4, scales, zeros, config
    )


def _gptq(parts: Parts, config: Json) -> StoredMatrix:
    """A word holds several inputs for one output; a word of zeros, several outputs."""
    words, zero_words, scales = parts["codes"].numpy().T, parts["zeros"].numpy(), parts["scales"].T
    bits = 32 * zero_words.shape[1] // len(words)
    _require(bits in (2, 3, 4, 8))
    zeros = _gptq_zeros(zero_words, bits, config)
    zeros = None if zeros is None or (zeros == 2 ** (bits - 1)).all() else zeros.T
    shape = len(words), 32 * words.shape[1] // bits
    return _integers(
        lambda rows: unpack(words[rows], bits), shape, bits, scales, zeros, config, parts.get("groups")
    )


def _gptq_zeros(words: np.ndarray, bits: int, config: Json) -> np.ndarray | None:
    """The first version stores one less than each zero."""
    if _gptq_format(config) == "gptq_v2":
        return unpack(words, bits)
    if "gptqmodel" not in str(config.get("meta")):
        return unpack(words, bits) + 1 & 2**bits - 1
    # GPTQModel subtracts from whole words, so that a zero may borrow from its neighbour.
    if bits != 3:
        return unpack(words.view(np.uint32) + np.uint32((2**32 - 1) // (2**bits - 1)), bits)
    if not config.get("sym"):  # its releases disagree on these
        raise CheckpointError("GPTQModel's asymmetric 3-bit weights are supported only as gptq_v2.")
    return None


def _gptq_format(config: Json) -> str:
    return config.get("checkpoint_format") or config.get("format") or "gptq"


def _packed_words(parts: Parts, config: Json) -> StoredMatrix:
    words, (outputs, inputs) = parts["codes"].numpy(), parts["shape"].tolist()
    stated = sorted({scheme["num_bits"] for scheme in _weight_schemes(config)})
    bits = next((bits for bits in stated if ceil(inputs * bits / 32) == words.shape[1]), 0)
    _require(bits and len(words) == outputs)
    zeros = unpack(parts["zeros"].numpy().T, bits).T[:outputs] if "zeros" in parts else None
    scales = parts["scales"].expand(outputs, -1)
    return _integers(
        lambda rows: unpack(words[rows], bits)[:, :inputs],
        (outputs, inputs),
        bits,
        scales,
        zeros,
        _weight_schemes(config)[0],
        parts.get("groups"),
    )


def _bytes(parts: Parts, config: Json) -> StoredMatrix:
    """FP8 or int8, with a scale for the matrix, for each output, for each group or for each block."""
    codes, scales = parts["codes"], parts["scales"]
    scales = scales.view(-1, 1) if scales.ndim < 2 else scales
    _require(scales.is_floating_point())
    scales = scales.float() if scales.itemsize == 1 else scales
    scheme = next(iter(_weight_schemes(config)), {})
    block = config.get("weight_block_size") or scheme.get("block_structure") or (1, scheme.get("group_size"))
    height, group = map(_groups, codes.shape, scales.shape, block)
    outputs = np.arange(len(codes))
    if "zeros" in parts or "groups" in parts:
        _require(codes.dtype == torch.int8)
        zeros = (
            parts["zeros"].numpy().view(np.uint8).reshape(scales.shape) ^ 0x80 if "zeros" in parts else None
        )
        unsigned, by_output = codes.numpy().view(np.uint8), outputs // height
        return _integers(
            lambda rows: unsigned[rows] ^ 0x80,
            (len(codes), codes.shape[1]),
            8,
            scales[by_output],
            None if zeros is None else zeros[by_output],
            scheme,
            parts.get("groups"),
        )

    def decode(rows: Index) -> Packed:
        taken = codes.view(torch.uint8)[rows].view(codes.dtype)
        return Packed(taken, 8, group, Scales(scales[outputs[rows] // height]))

    return StoredMatrix((len(codes), codes.shape[1]), decode)


def _mxfp4(parts: Parts, config: Json) -> StoredMatrix:
    pairs, exponents = parts["codes"].flatten(1).numpy(), parts["scales"].numpy()
    shape = len(pairs), 2 * pairs.shape[1]
    _require(exponents.dtype == np.uint8 and exponents.shape == (shape[0], shape[1] / mxfp4.GROUP))
    return StoredMatrix(shape, lambda rows: mxfp4.mxfp4(unpack(pairs[rows], 4), exponents[rows]))


def _weight_schemes(config: Json) -> list[Json]:
    return [
        group["weights"] for group in (config.get("config_groups") or {}).values() if group.get("weights")
    ]


FP8, WORDS = (torch.float8_e4m3fn,), (torch.int32,)
Q_TENSORS = {"codes": ".qweight", "scales": ".scales", "zeros": ".qzeros", "groups": ".g_idx"}
COMPANIONS = {"scales": ".weight_scale", "zeros": ".weight_zero_point", "groups": ".weight_g_idx"}
SCALED_FP8 = [
    StoredLayout({"codes": "", "scales": ending}, FP8, _bytes, "") for ending in ("_scale_inv", "_scale")
]
METHODS = {
    "awq": [StoredLayout(Q_TENSORS, WORDS, _awq)],
    "gptq": [StoredLayout(Q_TENSORS, WORDS, _gptq)],
    "compressed-tensors": [
        StoredLayout(
            {"codes": ".weight_packed", "shape": ".weight_shape"} | COMPANIONS, WORDS, _packed_words
        ),
        StoredLayout({"codes": ".weight_packed"} | COMPANIONS, (torch.uint8,), _mxfp4),
        StoredLayout({"codes": ".weight"} | COMPANIONS, (torch.int8, *FP8), _bytes),
    ],
    "fp8": SCALED_FP8,
    "fbgemm_fp8": SCALED_FP8,
    "mxfp4": [StoredLayout({"codes": "_blocks", "scales": "_scales"}, (torch.uint8,), _mxfp4, "")],
}


def refuse_unsupported(config: Json) -> None:
    method = config.get("quant_method")
    if method not in METHODS:
        raise CheckpointError(
            f"This checkpoint's {method!r} quantization is not supported (only {', '.join(METHODS)} "
            "and GGUF); use the original checkpoint with --quantization int8 or int4."
        )
    groups = (config.get("config_groups") or {}).values()
    variants: dict[str, list[tuple[object, tuple[str, ...]]]] = {
        "awq": [(config.get("version") or config.get("format"), ("gemm",)), (config.get("bits"), ("4",))],
        "gptq": [(_gptq_format(config), ("gptq", "gptq_v2")), (config.get("pack_dtype"), ("int32",))],
        "compressed-tensors": [
            *((source.get("format"), COMPRESSED) for source in (config, *groups)),
            ((config.get("sparsity_config") or {}).get("format"), ("dense",)),
            (config.get("transform_config") and "transform_config", ()),
        ],
    }
    for variant, supported in variants.get(method, ()):
        if variant and str(variant).lower() not in supported:
            raise CheckpointError(f"This checkpoint is {method} with {variant!r}, which is not supported.")


class QuantizedTensors:
    def __init__(self, files: TensorFiles, config: Json):
        self._files, self._config = files, config
        self._matrices: dict[str, tuple[StoredLayout, dict[str, str]]] = {}
        self.entries = {name: entry for name, entry in files.entries.items() if not IDLE.search(name)}
        for scheme in METHODS[config["quant_method"]]:
            for name, entry in list(self.entries.items()):
                stem = name.removesuffix(scheme.endings["codes"])
                names = {
                    role: stem + end for role, end in scheme.endings.items() if stem + end in self.entries
                }
                if names.get("codes") == name and "scales" in names and entry.dtype in scheme.types:
                    self._combine(stem + scheme.name, scheme, names)
        files.close()

    def read(self, weight: Weight) -> Tensor | StoredMatrix:
        if weight.name in self._matrices:
            return self._matrix(weight.name, weight.expert)
        return self._files.read(weight)

    def close(self) -> None:
        self._files.close()

    def _matrix(self, name: str, expert: int | None) -> StoredMatrix:
        scheme, names = self._matrices[name]
        parts = {role: self._files.map(stored, expert) for role, stored in names.items()}
        return scheme.read(parts, self._config)

    def _combine(self, name: str, scheme: StoredLayout, names: dict[str, str]) -> None:
        self._matrices[name] = scheme, names
        parts = {role: self.entries.pop(stored) for role, stored in names.items()}
        codes = parts["codes"]
        experts = codes.shape[:1] if len(codes.shape) > 2 else ()
        try:
            shape = experts + self._matrix(name, 0 if experts else None).shape
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"The tensors that go with {codes.full_name} are incomplete, or their shapes do not agree."
            ) from error
        size = sum(prod(part.shape) * getattr(part.dtype, "itemsize", 0) for part in parts.values())
        self.entries[name] = Entry(codes.full_name, shape, None, 8 * size / prod(shape), by_rows=True)
