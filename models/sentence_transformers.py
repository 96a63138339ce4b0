"""Reads what sentence-transformers saves beside a model: how it pools, and how long a text may be."""

from pathlib import Path
from typing import Any

from tailrace.kernels.interface import IDENTITY, Activation, Pooling
from tailrace.models.errors import CheckpointError
from tailrace.models.folder import read_json
from tailrace.models.spec import NormSpec, PoolingSpec
from tailrace.models.weights import MatrixSpec, Projection, Weight

# By name, with the flag that older versions set instead. Several modes are joined in this order.
MODES: dict[str, tuple[Pooling, str]] = {
    "cls": ("first", "pooling_mode_cls_token"),
    "max": ("max", "pooling_mode_max_tokens"),
    "mean": ("mean", "pooling_mode_mean_tokens"),
    "mean_sqrt_len_tokens": ("mean_sqrt_len", "pooling_mode_mean_sqrt_len_tokens"),
    "weightedmean": ("weighted_mean", "pooling_mode_weightedmean_tokens"),
    "lasttoken": ("last", "pooling_mode_lasttoken"),
}
ACTIVATIONS = {
    "Identity": IDENTITY,
    "Tanh": Activation("tanh"),
    "ReLU": Activation("relu"),
    "GELU": Activation("gelu"),
    "SiLU": Activation("silu"),
    "Sigmoid": Activation("sigmoid"),
}


def read_optional(folder: Path | None, name: str) -> dict[str, Any]:
    return read_json(folder / name) if folder and (folder / name).exists() else {}


def read_modules(folder: Path | None) -> list[tuple[str, Path]]:
    """The class and folder of each module that follows the transformer."""
    if not folder or not (folder / "modules.json").exists():
        return []
    modules = read_json(folder / "modules.json", list)
    if not all(isinstance(module, dict) and {"type", "path"} <= module.keys() for module in modules):
        raise CheckpointError(f"{folder / 'modules.json'} lists a module without a type or a path.")
    named = [(module["type"].rpartition(".")[2], folder / module["path"]) for module in modules]
    return [(kind, path) for kind, path in named if kind not in ("Transformer", "Dropout")]


def read_embedder(modules: list[tuple[str, Path]], width: int) -> PoolingSpec:
    """A model that was saved without modules takes the mean, as in sentence-transformers."""
    if not modules:
        return PoolingSpec("embed", ("mean",), width)
    (kind, folder), *rest = modules
    if kind != "Pooling":
        raise unsupported(kind)
    config = read_json(folder / "config.json")
    modes = read_modes(config, folder)
    width *= len(modes)
    layers: list[Projection | NormSpec] = []
    for kind, folder in rest:
        if kind == "Dense":
            layer, width = read_dense(folder, width)
            layers.append(layer)
        elif kind == "Normalize":
            layers.append(unit_length(width))
        else:
            raise unsupported(kind)
    return PoolingSpec(
        "embed", modes, width, tuple(layers), kind == "Normalize", config.get("include_prompt", True)
    )


def read_modes(config: dict[str, Any], folder: Path) -> tuple[Pooling, ...]:
    flagged = [name for name, (_, flag) in MODES.items() if config.get(flag)]
    stated = config.get("pooling_mode") or flagged or "mean"
    names = [stated] if isinstance(stated, str) else stated
    if unknown := [name for name in names if name not in MODES]:
        raise CheckpointError(f"{folder / 'config.json'} names the unknown pooling mode {unknown[0]!r}.")
    return tuple(MODES[name][0] for name in names)


def read_dense(folder: Path, inputs: int) -> tuple[Projection, int]:
    config = read_json(folder / "config.json")
    outputs, activation = config["out_features"], config.get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in ACTIVATIONS or config.get("use_residual"):
        raise unsupported(f"Dense with {'a residual' if activation in ACTIVATIONS else activation}")
    weight = Weight(f"{folder.name}.linear.weight", (outputs, inputs))
    biases = (Weight(f"{folder.name}.linear.bias", (outputs,)),) if config.get("bias", True) else ()
    return Projection((MatrixSpec((weight,), biases),), ACTIVATIONS[activation], "float"), outputs


def unit_length(width: int) -> NormSpec:
    """An RMS norm gives a length of sqrt(width)."""
    return NormSpec(Weight(None, (width,)).then(lambda ones: ones * width**-0.5), eps=1e-24 / width)


def read_length(folder: Path | None) -> int | None:
    """The longest text that the model was made for."""
    stated = read_optional(folder, "sentence_bert_config.json").get("max_seq_length")
    length = stated or read_optional(folder, "tokenizer_config.json").get("model_max_length")
    return int(length) if length and length > 0 else None


def unsupported(kind: str) -> CheckpointError:
    return CheckpointError(
        f"The sentence-transformers module {kind} is not supported (only Pooling, then Dense and Normalize)."
    )
