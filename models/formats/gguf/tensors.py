"""A GGUF file's tensors, under the names and in the order of rows that transformers has."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES
from torch import Tensor

from tailrace.kernels.interface.packed import Packed
from tailrace.models.config import Config
from tailrace.models.errors import CheckpointError
from tailrace.models.formats.gguf.blocks import FLOATS, PACKED, decode
from tailrace.models.formats.gguf.header import Header, TensorInfo
from tailrace.models.formats.gguf.names import original_name
from tailrace.models.formats.stored import Entry, Index, StoredMatrix, log_widening, widen
from tailrace.models.weights import Weight

# Their originals are in float16, and their keys need its precision.
FLOAT16_ARCHITECTURES = ("gptneox", "phi2")
# These are in the config.
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
# Matrices that may have one row, and are then stored as vectors.
ONE_ROW = ("ffn_gate_inp_shexp.weight", "token_types.weight", "cls.output.weight")


@dataclass(frozen=True)
class View:
    """Rows of tensors that are laid end to end, within each expert if they stack experts."""

    parts: tuple[TensorInfo, ...]
    rows: np.ndarray
    experts: tuple[int, ...] = ()  # their count, if any
    columns: np.ndarray | None = None
    change: Callable[[Tensor], Tensor] | None = None  # only small tensors have one
    row_shape: tuple[int, ...] = ()

    @classmethod
    def whole(cls, tensor: TensorInfo) -> "View":
        if tensor.name.endswith(ONE_ROW) and len(tensor.shape) == 1:
            tensor = tensor._replace(shape=(1, *tensor.shape))
        stacks = int("_exps." in tensor.name and len(tensor.shape) > 1)
        experts, (rows, *row_shape) = tensor.shape[:stacks], tensor.shape[stacks:]
        return cls((tensor,), np.arange(rows), experts, row_shape=tuple(row_shape))

    @property
    def is_matrix(self) -> bool:
        return len(self.row_shape) == 1 and self.change is None

    def take(self, rows: Index) -> "View":
        return replace(self, rows=self.rows[rows])

    def join(self, other: "View") -> "View":
        length = sum(part.shape[len(self.experts)] for part in self.parts)
        return replace(self, parts=self.parts + other.parts, rows=np.append(self.rows, other.rows + length))


def swapped(count: int, first: int, second: int, inner: int = 1) -> np.ndarray:
    """The order that turns [..., first, second, inner] into [..., second, first, inner]."""
    return np.arange(count).reshape(-1, first, second, inner).swapaxes(1, 2).reshape(-1)


class Layer:
    """One layer's views by their GGUF names. Each method undoes something that llama.cpp's converter does."""

    def __init__(self, views: dict[str, View], config: Any):
        self.views, self.config = views, config

    def edit(self, module: str, change: Callable[[View], View]) -> None:
        for name in (module, f"{module}.weight", f"{module}.bias"):
            if name in self.views:
                self.views[name] = change(self.views[name])

    def split(self, fused: str, sizes: dict[str, int]) -> None:
        for kind in ("weight", "bias"):
            if view := self.views.pop(f"{fused}.{kind}", None):
                bounds = pairwise(accumulate(sizes.values(), initial=0))
                for name, (start, stop) in zip(sizes, bounds, strict=True):
                    self.views[f"{name}.{kind}"] = view.take(slice(start, stop))

    def separate_qkv(self) -> None:
        output = self.views.get("attn_output.weight")
        if output and (fused := self.views.get("attn_qkv.weight")):
            gated = hasattr(self.config, "linear_num_key_heads")  # hybrids have a gate beside each query
            queries = output.row_shape[0] * (2 if gated else 1)
            keys = (len(fused.rows) - queries) // 2
            self.split("attn_qkv", {"attn_q": queries, "attn_k": keys, "attn_v": keys})

    def fuse_experts(self) -> None:
        for kind in ("weight", "bias"):
            gate, up = f"ffn_gate_exps.{kind}", f"ffn_up_exps.{kind}"
            if gate in self.views and up in self.views:
                self.views[f"ffn_gate_up_exps.{kind}"] = self.views.pop(gate).join(self.views.pop(up))

    def rotary_halves(self) -> None:
        """llama.cpp turns neighbouring rows of a head together, where we pair its two halves."""
        for module in ("attn_q", "attn_k"):
            self.edit(module, lambda view: view.take(swapped(len(view.rows), self.config.head_dim // 2, 2)))

    def qkv_by_head(self) -> None:
        heads = self.config.num_attention_heads
        size = self.config.hidden_size // heads
        self.edit("attn_qkv", lambda view: view.take(swapped(len(view.rows), 3, heads, size)))

    def woven_experts(self) -> None:
        self.edit("ffn_gate_up_exps", lambda view: view.take(swapped(len(view.rows), 2, len(view.rows) // 2)))

    def delta_net(self) -> None:
        self.edit("ssm_a", lambda view: replace(view, change=lambda rate: rate.neg().log()))
        self.edit("ssm_conv1d", lambda view: replace(view, change=lambda taps: taps[:, None]))

    def inputs_by_key_head(self) -> None:
        if gate := self.views.pop("attn_gate.weight", None):
            joined, values = self.views.pop("attn_qkv.weight").join(gate), len(gate.rows)
            keys = len(joined.rows) // 2 - values
            runs = np.split(np.arange(len(joined.rows)), np.cumsum([keys, keys, values]))
            by_head = np.hstack([run.reshape(self.config.linear_num_key_heads, -1) for run in runs])
            self.views["ssm_in.weight"] = joined.take(by_head.reshape(-1))

    def grouped_value_heads(self) -> None:
        """The file's value heads take turns among the key heads, where ours lie together by key head."""
        config = self.config
        heads, size = config.linear_num_value_heads, config.linear_value_head_dim
        key_heads = config.linear_num_key_heads
        keys = 2 * key_heads * config.linear_key_head_dim
        self.split("attn_qkv_gate", {"attn_qkv": keys + heads * size, "attn_gate": heads * size})
        self.split("ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads})
        by_head, values = (swapped(heads * run, heads // key_heads, key_heads, run) for run in (1, size))
        channels = np.append(np.arange(keys), keys + values)
        orders = dict.fromkeys(("ssm_beta", "ssm_alpha", "ssm_dt", "ssm_a"), by_head)
        orders |= {"attn_gate": values, "attn_qkv": channels, "ssm_conv1d": channels}
        for module, order in orders.items():
            self.edit(module, partial(View.take, rows=order))
        self.edit("ssm_out", lambda view: replace(view, columns=values))


UNDO: dict[str, tuple[Callable[[Layer], None], ...]] = {
    **dict.fromkeys(("llama", "mistral3", "smollm3", "granite", "granitemoe"), (Layer.rotary_halves,)),
    "gptneox": (Layer.qkv_by_head,),
    "gpt-oss": (Layer.woven_experts,),
    "qwen3next": (Layer.delta_net, Layer.inputs_by_key_head),
    **dict.fromkeys(("qwen35", "qwen35moe"), (Layer.delta_net, Layer.grouped_value_heads)),
}


class GgufTensors:
    def __init__(self, header: Header, config: Config):
        self._views = _arrange(header, config)
        self._float = torch.float16 if header.architecture in FLOAT16_ARCHITECTURES else torch.bfloat16
        for kind, tensor in {tensor.type: tensor for tensor in header.tensors.values()}.items():
            if kind not in FLOATS and kind not in PACKED:
                _check_readable(tensor)
                log_widening(f"Weights of the GGUF type {kind.name}")
        self.entries = {name: self._entry(view) for name, view in self._views.items()}

    def read(self, weight: Weight) -> Tensor | StoredMatrix:
        assert weight.name
        view = self._views[weight.name]
        parts = [(part.map() if weight.expert is None else part.map()[weight.expert]) for part in view.parts]
        if not view.is_matrix:
            rows = torch.cat(
                [
                    widen(decode(np.atleast_2d(data), part.type)).float().view(-1, *view.row_shape)
                    for data, part in zip(parts, view.parts, strict=True)
                ]
            )[view.rows]
            return view.change(rows) if view.change else rows

        def decode_rows(rows: Index) -> Packed | Tensor:
            """A view has at most two parts, and a family takes each band from one of them."""
            first = rows.start if isinstance(rows, slice) else rows[0]
            if first < len(parts[0]):
                return decode(parts[0][rows], view.parts[0].type)
            return decode(parts[1][_shifted(rows, -len(parts[0]))], view.parts[1].type)

        return StoredMatrix((len(view.rows), view.row_shape[0]), decode_rows, view.rows, view.columns)

    def close(self) -> None:
        pass

    def _entry(self, view: View) -> Entry:
        shape, first = (len(view.rows), *view.row_shape), view.parts[0]
        if view.change:
            shape = tuple(view.change(torch.empty(shape)).shape)
        values, size = GGML_QUANT_SIZES[first.type]
        bits = 8 * size / values if first.type in PACKED and view.is_matrix else 0
        return Entry(
            first.name, view.experts + shape, FLOATS.get(first.type, self._float), bits, view.is_matrix
        )


def _shifted(rows: Index, by: int) -> Index:
    return slice(rows.start + by, rows.stop + by) if isinstance(rows, slice) else rows + by


def _arrange(header: Header, config: Config) -> dict[str, View]:
    layers: dict[int | None, dict[str, View]] = {}
    for name, tensor in header.tensors.items():
        if name not in ROPE_TENSORS:
            match = re.fullmatch(r"blk\.(\d+)\.(.+)", name)
            index, inner = (int(match[1]), match[2]) if match else (None, name)
            layers.setdefault(index, {})[inner] = View.whole(tensor)
    family, depth = config.family, config.text.num_hidden_layers
    for index in range(depth, header.value(".block_count")):  # layers that draft further tokens
        layers.pop(index, None)

    views = {}
    for index, found in layers.items():
        layer = Layer(found, config.text)
        if len(family.names.qkv) > 1:
            layer.separate_qkv()
        layer.fuse_experts()
        for undo in UNDO.get(header.architecture, ()):
            undo(layer)
        for name, view in found.items():
            if family.norm_offset and "norm" in name and name != "ssm_norm.weight":
                view = replace(view, change=lambda weight: weight - family.norm_offset)
            views[original_name(name, index, header.architecture, family)] = view
    return views


def _check_readable(tensor: TensorInfo) -> None:
    try:
        decode(np.zeros((1, tensor.row_bytes), np.uint8), tensor.type)
    except NotImplementedError:
        raise CheckpointError(
            f"The weight {tensor.name} is stored as GGUF type {tensor.type.name}, which is not supported."
        ) from None
