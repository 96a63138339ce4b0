"""A LoRA adapter as the peft library saves it, read and checked on its own."""

import re
from hashlib import sha256
from math import isfinite, sqrt
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from tailrace.kernels.interface.lora import LowRank
from tailrace.models.errors import CheckpointError, brief, damaged
from tailrace.models.folder import ADAPTER_CONFIG, ADAPTER_FILES, read_json
from tailrace.models.storage import WRAPPERS

FACTOR = re.compile(r"(.+)\.lora_([AB])(?:\.default)?\.weight")
# Text never passes through these parts of a multimodal model.
TOWERS = re.compile(r"\b(visual|vision_\w+|audio_tower|multi_modal_projector|embed_(vision|audio))\.")
# Each changes what an adapter computes.
LACKING = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
)
# The others, such as PiSSA and LoftQ, also rewrite the base's weights.
PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


class Adapter:
    def __init__(self, name: str, folder: str | Path):
        self.name, self.config = name, read_json(Path(folder) / ADAPTER_CONFIG)
        self._check_features()
        factors: dict[str, dict[str, Tensor]] = {}
        for key, tensor in self._read_tensors(Path(folder)).items():
            key = key.removeprefix("base_model.model.")
            if TOWERS.search(key):
                continue
            if not (match := FACTOR.fullmatch(key)):
                raise self.refusal(f"holds {key}, but only low-rank updates of linear layers are supported")
            factors.setdefault(match[1], {})[match[2]] = tensor
        if not factors:
            raise self.refusal("holds no weights for a language model")
        # By the name that a spec has for the weight.
        self.updates = {
            f"{WRAPPERS.sub('', module)}.weight": self._update(module, pair)
            for module, pair in factors.items()
        }

    @property
    def nbytes(self) -> int:
        return sum(factor.nbytes for update in self.updates.values() for factor in update)

    def digest(self) -> bytes:
        """Of all that the adapter does to a model, whatever it is called and wherever it lies."""
        digest = sha256()
        for name, update in sorted(self.updates.items()):
            for factor in update:
                digest.update(f"{name}{list(factor.shape)}".encode())
                digest.update(factor.contiguous().numpy().data)
        return digest.digest()

    def refusal(self, cause: str) -> CheckpointError:
        return CheckpointError(f"The adapter {self.name} {cause}.")

    def targets(self, module: str) -> bool:
        """Whether the config says for certain that this module has an update."""
        names = self.config.get("target_modules")
        narrowed = self.config.get("layers_to_transform") is not None or self.config.get("exclude_modules")
        return isinstance(names, list) and not narrowed and any(module.endswith(f".{name}") for name in names)

    def _check_features(self) -> None:
        if (kind := self.config.get("peft_type", "LORA")) != "LORA":
            raise self.refusal(f"is of the type {kind}, but only LORA is supported")
        if feature := next(filter(self.config.get, LACKING), None):
            raise self.refusal(f"sets {feature}, which is not supported")
        if (start := self.config.get("init_lora_weights", True)) not in PLAIN_INITIALIZATIONS:
            raise self.refusal(
                f"was initialized with {start}, which changes the base's weights; convert it to a plain LoRA"
            )

    def _read_tensors(self, folder: Path) -> dict[str, Tensor]:
        file = next((folder / name for name in ADAPTER_FILES if (folder / name).is_file()), None)
        if file is None:
            raise self.refusal(f"has no {' or '.join(ADAPTER_FILES)} in {folder}")
        try:
            if file.suffix == ".safetensors":
                return load_file(file)
            tensors = torch.load(file, map_location="cpu", weights_only=True)
            return {str(key): tensor.detach() for key, tensor in tensors.items()}
        except Exception as error:  # each library has its own kinds for a file that it cannot parse
            raise damaged(file) from error

    def _update(self, module: str, pair: dict[str, Tensor]) -> LowRank:
        if len(pair) < 2:
            raise self.refusal(f"has only lora_{min(pair)} for {module}")
        try:
            rank, alpha = (
                self._setting(module, "rank_pattern", "r"),
                self._setting(module, "alpha_pattern", "lora_alpha"),
            )
            scale = float(alpha) / (sqrt(rank) if self.config.get("use_rslora") else rank)
        except (re.error, ArithmeticError, AttributeError, TypeError, ValueError) as error:
            raise self.refusal(f"has an invalid rank or alpha in {ADAPTER_CONFIG}: {brief(error)}") from error
        down, up = pair["A"].float(), pair["B"].float() * scale
        if not (down.ndim == up.ndim == 2 and len(down) == up.shape[1] == rank):
            shapes = f"{list(down.shape)} and {list(up.shape)}"
            raise self.refusal(
                f"has factors of shape {shapes} for {module}, but its config gives the rank {rank}"
            )
        if not isfinite(down.sum() + up.sum()):
            raise self.refusal(f"has values that are not finite for {module}")
        return LowRank(down, up)

    def _setting(self, module: str, patterns: str, default: str) -> Any:
        """The first pattern that matches the end of the name wins. peft's default is 8 for both."""
        stated = (self.config.get(patterns) or {}).items()
        matching = (value for pattern, value in stated if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return next(matching, self.config.get(default, 8))
