"""Finds a model on disk, or downloads it from the Hugging Face Hub."""

import os
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

from tailrace.models.errors import CheckpointError, brief
from tailrace.models.folder import WEIGHT_FILES, weight_files

TIMEOUT_SECONDS = 30
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "sentencepiece.bpe.model")
SMALL_FILES = [
    *VOCABULARIES,
    *(name for name in WEIGHT_FILES if name.endswith(".json")),
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*",
]


def download(name_or_folder: str | Path, revision: str | None = None, weights: bool = True) -> Path:
    """Returns the model's folder. A model that is already in the cache needs no network."""
    name = str(name_or_folder)
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return path
    if os.path.isfile(path):
        raise CheckpointError(f"{name} is a file; name the folder that holds config.json and the weights.")
    try:
        return _cached(name, revision, weights) or _fetch(name, revision, weights)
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


def _cached(name: str, revision: str | None, weights: bool) -> Path | None:
    found = (hub.try_to_load_from_cache(name, file, revision=revision) for file in VOCABULARIES)
    folder = next((Path(path).parent for path in found if isinstance(path, str)), None)
    if folder and weights:
        try:
            weight_files(folder, os.listdir(folder), name)
        except CheckpointError:
            return None
    return folder


def _fetch(name: str, revision: str | None, weights: bool) -> Path:
    """The weights come last, so that a cache that holds them holds everything."""
    model = hub.model_info(name, revision=revision, timeout=TIMEOUT_SECONDS)
    available = [file.rfilename for file in model.siblings or ()]
    folder = Path(hub.snapshot_download(name, revision=revision, allow_patterns=SMALL_FILES))
    if weights:
        files = weight_files(folder, available, name)
        # Imported late, since it brings in torch. An unsupported model is refused before its download.
        from tailrace.models.checkpoint import Checkpoint

        Checkpoint(folder, dummy=True)
        hub.snapshot_download(name, revision=folder.name, allow_patterns=files)
    return folder
