"""Downloads, against a stand-in for the Hub that never opens a socket."""

import hashlib
import json
import os
import re
import subprocess
import sys

import httpx2
import huggingface_hub
import pytest
from huggingface_hub.utils._http import default_client_factory

from tailrace.models.hub import download, download_adapter
from tests.models.harness import refused

NAME, COMMIT = "someone/model", "c" * 40
SMALL = {
    "config.json": b'{"model_type": "gpt2"}',
    "tokenizer.json": b"{}",
    "chat_template.jinja": b"",
    "tokenizer_config.json": b"{}",
}
CLUTTER = dict.fromkeys(
    ["training_args.bin", "consolidated.safetensors", "onnx/config.json", "custom.py"], b"x"
)
SHARDS = {
    "model.safetensors.index.json": json.dumps(
        {"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}
    ).encode(),
    "1.safetensors": b"one",
    "2.safetensors": b"two",
}


class Hub:
    def __init__(self):
        self.files = SMALL | SHARDS
        self.requests = 0
        self.details = {}
        self.gated = self.down = False

    def answer(self, request):
        self.requests += 1
        path = request.url.path
        if self.down:
            raise httpx2.ConnectError("Network is unreachable")
        if NAME not in path:
            return httpx2.Response(401, headers={"X-Error-Code": "RepoNotFound"})
        if path.endswith("/revision/v9"):
            return httpx2.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
        digests = {name: hashlib.sha1(content).hexdigest() for name, content in self.files.items()}
        if "/tree/" in path:
            sizes = {name: len(content) for name, content in self.files.items()}
            tree = [
                {"type": "file", "path": name, "oid": digests[name], "size": sizes[name]} for name in sizes
            ]
            return httpx2.Response(200, json=tree)
        if path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in self.files]
            return httpx2.Response(200, json={"id": NAME, "sha": COMMIT, "siblings": siblings} | self.details)
        if self.gated:
            return httpx2.Response(401, headers={"X-Error-Code": "GatedRepo"})
        name = re.sub(r".*/resolve/\w+/", "", path)
        return httpx2.Response(
            200, content=self.files[name], headers={"ETag": digests[name], "X-Repo-Commit": COMMIT}
        )


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(hub.answer)))
    yield hub
    huggingface_hub.set_client_factory(default_client_factory)


@pytest.mark.parametrize(
    ("wanted", "unwanted"),
    [
        ({"model.safetensors": b"new"}, {"pytorch_model.bin": b"old"}),
        (SHARDS, {"pytorch_model.bin": b"old"}),
        ({"pytorch_model.bin": b"old"}, {}),
    ],
)
def test_only_the_needed_files_are_fetched(hub, wanted, unwanted):
    hub.files = SMALL | CLUTTER | wanted | unwanted
    folder = download(NAME)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == SMALL | wanted


def test_a_cached_model_needs_no_network(hub):
    folder, requests = download(NAME), hub.requests
    assert download(NAME) == download(NAME, revision=COMMIT) == download(NAME, weights=False) == folder
    assert hub.requests == requests


def test_a_partial_download_is_completed(hub):
    assert "1.safetensors" not in os.listdir(download(NAME, weights=False))
    (download(NAME) / "2.safetensors").unlink()
    assert (download(NAME) / "2.safetensors").read_bytes() == b"two"


def test_a_folder_is_used_as_it_is(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert download(str(tmp_path)) == download("~") == tmp_path
    assert hub.requests == 0


def test_refusals(hub, tmp_path):
    with refused("someone/modle is neither a folder nor a model on Hugging Face: check the spelling"):
        download("someone/modle")
    with refused("is neither a folder nor a Hugging Face model name"):
        download(str(tmp_path / "absent"))
    with refused("is a file; name the folder"):
        download(__file__)
    with refused("has no revision v9"):
        download(NAME, revision="v9")
    hub.gated = True
    with refused("is gated: request access"):
        download(NAME)
    hub.down = True
    with refused("could not be downloaded: Network is unreachable"):
        download(NAME)


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub, tmp_path):
    hub.files = hub.files | {"config.json": b'{"model_type": "mamba"}'}
    with refused("The model type 'mamba' is not supported"):
        download(NAME)
    hub.files, hub.details = {"model.gguf": b"x"}, {"gguf": {"architecture": "rwkv7"}}
    with refused("The GGUF architecture 'rwkv7' is not supported"):
        download(NAME)
    assert not [*tmp_path.rglob("*.safetensors"), *tmp_path.rglob("*.gguf")]


@pytest.mark.parametrize("vocabulary", ["tekken.json", "tokenizer.model", "vocab.txt"])
def test_a_repository_with_one_other_vocabulary(hub, tmp_path, vocabulary):
    files = {"config.json": SMALL["config.json"], vocabulary: b"words", "chat_template.json": b"{}"}
    hub.files = files | SHARDS
    folder, requests = download(NAME, cache_dir=str(tmp_path / "own")), hub.requests
    assert folder.is_relative_to(tmp_path / "own") and set(os.listdir(folder)) == set(hub.files)
    assert download(NAME, cache_dir=str(tmp_path / "own")) == folder and hub.requests == requests


def test_an_embedder_that_was_cached_without_its_pooling(hub):
    hub.files = hub.files | {"modules.json": b"[]", "1_Pooling/config.json": b"{ }"}
    huggingface_hub.snapshot_download(NAME, allow_patterns=[*SMALL, *SHARDS])
    assert (download(NAME) / "1_Pooling/config.json").exists()


SPLIT = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
GGUFS = [*SPLIT, "m-BF16.gguf", "m.f16.gguf", "mmproj-F16.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf"]


@pytest.mark.parametrize(
    ("tag", "wanted"),
    [
        ("", ["m-Q4_K_M.gguf"]),
        (":q4_k_m", ["m-Q4_K_M.gguf"]),
        (":UD-Q4_K_M", ["m-UD-Q4_K_M.gguf"]),
        (":F16", ["m.f16.gguf"]),
        (":m-BF16.gguf", ["m-BF16.gguf"]),
        (":Q8_0", SPLIT),
    ],
)
def test_one_gguf_model_is_fetched(hub, tmp_path, tag, wanted):
    hub.files = {name: name.encode() for name in [*GGUFS, "config.json"]}
    file, requests = download(NAME + tag), hub.requests
    snapshot = next(tmp_path.glob("*/snapshots/*"))
    assert file == snapshot / wanted[0]
    assert sorted(path for path in snapshot.rglob("*") if path.is_file()) == [snapshot / n for n in wanted]
    assert download(f"hf.co/{NAME}{tag}") == download(f"{snapshot}{tag}") == file
    assert hub.requests == requests


def test_a_cached_gguf_file_does_not_stand_in_for_the_default(hub):
    hub.files = {name: name.encode() for name in GGUFS}
    download(f"{NAME}:BF16")
    assert download(NAME).name == "m-Q4_K_M.gguf"


@pytest.mark.parametrize(
    ("files", "tag", "cause"),
    [
        (GGUFS, ":Q4_K", "no GGUF file for Q4_K; write someone/model:NAME with one of m.f16.gguf, "),
        (["7b-Q4_0.gguf", "13b-Q4_0.gguf"], ":Q4_0", "several GGUF files for Q4_0"),
        (["m-Q4_0.gguf", "m-Q5_0.gguf"], "", "several GGUF files; "),
        (SPLIT[:1], ":Q8_0", f"lacks the file {SPLIT[1]}"),
        (SMALL | SHARDS, ":Q8_0", "has no GGUF file."),
    ],
)
def test_gguf_refusals(hub, files, tag, cause):
    hub.files = dict.fromkeys(files, b"x")
    with refused(cause):
        download(NAME + tag)


def test_downloading_an_adapter(hub):
    with refused(f"{NAME} is not an adapter"):
        download_adapter(NAME)
    needed = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"x"}
    hub.files = needed | CLUTTER | {"adapter_model.bin": b"y", "checkpoint-5/adapter_model.safetensors": b"z"}
    folder = download_adapter(NAME)
    assert set(os.listdir(folder)) == set(needed)
    hub.down = True
    assert download_adapter(NAME) == folder


def test_an_adapter(hub, tmp_path):
    hub.files = {"adapter_config.json": b'{"base_model_name_or_path": "a/b"}', "adapter_model.bin": b"x"}
    with refused(f"{NAME} is a LoRA adapter, not a model; serve a/b with --lora-modules"):
        download(NAME)
    with refused("is a LoRA adapter"):
        download(next(tmp_path.glob("*/snapshots/*")))


def test_a_repository_without_usable_weights(hub):
    hub.files = SMALL | {"model.onnx": b"x"}
    with refused(f"{NAME} has no model.safetensors"):
        download(NAME)


def test_downloading_imports_neither_torch_nor_transformers():
    code = "import sys, tailrace.models.hub; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
