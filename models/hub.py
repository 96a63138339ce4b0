"""Finds a model on disk, or downloads it from the Hugging Face Hub."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import filter_repo_objects

from tailrace.models.errors import CheckpointError, brief
from tailrace.models.folder import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    WEIGHT_FILES,
    is_gguf,
    refuse_adapter,
    weight_files,
)
from tailrace.models.formats.gguf.config import refuse_architecture
from tailrace.models.formats.gguf.files import DEFAULT_TAG, choose, gguf_models

TIMEOUT_SECONDS = 30
VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
)
TEKKEN = "tekken.json"  # large, and needed only where there is no other vocabulary
# An embedder without these would load, and pool wrongly.
POOLING_FILES = [
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "[0-9]_*/config.json",
    "[0-9]_Dense/model.safetensors",
]
SMALL_FILES = [
    *VOCABULARIES,
    *POOLING_FILES,
    *(name for name in WEIGHT_FILES if name.endswith(".json")),
    "config.json",
    ADAPTER_CONFIG,
    "generation_config.json",
    "quantize_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*",
]


def download(
    model: str | Path,
    revision: str | None = None,
    weights: bool = True,
    cache_dir: str | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Path:
    """Returns the model's folder or GGUF file. A model that is already in the cache needs no network.

    A folder's or a repository's name may end in a colon and a tag that picks one of its GGUF files.
    """
    name, tag = str(model), None
    if not os.path.exists(os.path.expanduser(name)) and ":" in name:
        name, tag = name.rsplit(":", 1)
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        available = _listing(path)
        if _means_gguf(available, tag):
            return path / choose(available, tag, name)[0]
        if weights:
            refuse_adapter(path, available, name)
        return path
    if os.path.isfile(path):
        if not is_gguf(path):
            raise CheckpointError(
                f"{name} is a file; name the folder that holds config.json and the weights."
            )
        return path
    if name.lower().endswith(".gguf") and name.count("/") != 1:
        raise CheckpointError(f"There is no file {name}.")
    repository = _Repository(name.removeprefix("hf.co/"), tag, revision, cache_dir)
    with _explained(repository.name, revision):
        return repository.cached(weights) or repository.fetch(weights, overrides)


def download_adapter(name: str, cache_dir: str | None = None) -> Path:
    """Returns the adapter's folder. One that is already in the cache needs no network."""
    if os.path.isdir(path := os.path.expanduser(name)):
        return Path(path)
    with _explained(name, None):
        return _Repository(name.removeprefix("hf.co/"), None, None, cache_dir).adapter()


def _listing(folder: Path) -> list[str]:
    """Split GGUF files often have a folder for each type."""
    return [str(path.relative_to(folder)) for glob in ("*", "*/*") for path in folder.glob(glob)]


def _means_gguf(available: Collection[str], tag: str | None) -> bool:
    return bool(tag or (gguf_models(available) and not any(name in available for name in WEIGHT_FILES)))


@dataclass(frozen=True)
class _Repository:
    name: str
    tag: str | None
    revision: str | None
    cache_dir: str | None

    def cached(self, weights: bool) -> Path | None:
        place: dict[str, Any] = {"revision": self.revision, "cache_dir": self.cache_dir}
        try:
            folder = Path(hub.snapshot_download(self.name, allow_patterns=[], local_files_only=True, **place))
        except errors.LocalEntryNotFoundError:
            return None
        present = _listing(folder)
        try:
            available, tag = [file.path for file in hub.get_cached_repo_tree(self.name, **place)], self.tag
        except errors.CachedRepoTreeNotFoundError:  # the one GGUF file that is here may be one of many
            available, tag = present, self.tag or DEFAULT_TAG
        try:
            if _means_gguf(available, self.tag):
                needed = choose(available, tag, self.name)
                return folder / needed[0] if set(needed) <= set(present) else None
            if weights:
                weight_files(folder, present, self.name)
        except CheckpointError:
            return None
        pools = set(filter_repo_objects(available, allow_patterns=POOLING_FILES)) <= set(present)
        return folder if pools and any(name in present for name in (*VOCABULARIES, TEKKEN)) else None

    def fetch(self, weights: bool, overrides: Mapping[str, Any] | None) -> Path:
        """The weights come last, so that a cache that holds them holds everything."""
        model = hub.model_info(self.name, revision=self.revision, timeout=TIMEOUT_SECONDS)
        available = [file.rfilename for file in model.siblings or ()]
        if _means_gguf(available, self.tag):
            files = choose(available, self.tag, self.name)
            # The Hub reports one of the files' architecture, which may be a vision projector's.
            if (architecture := (model.gguf or {}).get("architecture", "clip")) != "clip":
                refuse_architecture(architecture)
            return self._download(files, self.revision) / files[0]
        tekken = [] if any(name in available for name in VOCABULARIES) else [TEKKEN]
        folder = self._download(SMALL_FILES + tekken, self.revision)
        if weights:
            refuse_adapter(folder, available, self.name)
            files = weight_files(folder, available, self.name)
            # Imported late, since it brings in torch. An unsupported model is refused before its download.
            from tailrace.models.checkpoint import Checkpoint

            Checkpoint(folder, dummy=True, overrides=overrides)
            self._download(files, folder.name)
        return folder

    def adapter(self) -> Path:
        for file in ADAPTER_FILES:
            found = [
                hub.try_to_load_from_cache(self.name, one, self.cache_dir) for one in (ADAPTER_CONFIG, file)
            ]
            if all(isinstance(path, str) for path in found):
                return Path(str(found[0])).parent
        available = [
            file.rfilename for file in hub.model_info(self.name, timeout=TIMEOUT_SECONDS).siblings or ()
        ]
        if ADAPTER_CONFIG not in available:
            raise CheckpointError(f"{self.name} is not an adapter: it has no {ADAPTER_CONFIG}.")
        return self._download(
            [ADAPTER_CONFIG, *[file for file in ADAPTER_FILES if file in available][:1]], None
        )

    def _download(self, patterns: list[str], revision: str | None) -> Path:
        return Path(
            hub.snapshot_download(
                self.name, revision=revision, cache_dir=self.cache_dir, allow_patterns=patterns
            )
        )


@contextmanager
def _explained(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError as error:
        raise CheckpointError(f"{name} is neither a folder nor a Hugging Face model name.") from error
    except errors.GatedRepoError as error:
        raise CheckpointError(
            f"{name} is gated: request access at https://huggingface.co/{name}, then set HF_TOKEN."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise CheckpointError(
            f"{name} is neither a folder nor a model on Hugging Face: "
            "check the spelling, or set HF_TOKEN if it is private."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise CheckpointError(f"{name} has no revision {revision}.") from error
    except (OSError, errors.HTTPError) as error:
        raise CheckpointError(
            f"{name} is not a folder or a cached model, and could not be downloaded: {brief(error)}."
        ) from error
