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

from tailrace.models.hub import download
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
            return httpx2.Response(200, json={"id": NAME, "sha": COMMIT, "siblings": siblings})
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
    hub.files = hub.files | {"config.json": b'{"model_type": "bert"}'}
    with refused("The model type 'bert' is not supported"):
        download(NAME)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_repository_without_usable_weights(hub):
    hub.files = SMALL | {"model.gguf": b"x"}
    with refused(f"{NAME} has no model.safetensors"):
        download(NAME)


def test_downloading_imports_neither_torch_nor_transformers():
    code = "import sys, tailrace.models.hub; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
