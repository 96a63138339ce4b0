"""What the server makes of the machine's cards."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tailrace.server.engine.inputs import Span
from tailrace.server.engine.processes.ranks import Ranks
from tailrace.server.engine.startup import backends, budget
from tailrace.server.messages import EngineConfig, EngineError

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12020). Please update it."


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def build(capability=None, listed=0, device_files=(), built=True):
        def fail():
            raise RuntimeError(OLD_DRIVER)

        for name in device_files:
            (tmp_path / name).touch()
        monkeypatch.setattr(backends, "DEVICE_FILES", tmp_path)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: capability is not None)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: listed)
        monkeypatch.setattr(torch.cuda, "init", fail)
        monkeypatch.setattr(torch.cuda, "set_device", lambda rank: None)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda rank: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda rank: "Tesla T4")

    return build


def device(backend="auto"):
    return backends.open_device(EngineConfig("model", backend=backend), rank=0).type


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_an_old_card_is_refused(machine, backend):
    machine((7, 5), listed=1)
    with pytest.raises(EngineError, match=r"Tesla T4 has compute capability 7\.5.* 8\.0.*--backend cpu"):
        device(backend)
    assert (device("cpu"), device("reference")) == ("cpu", "cuda")


@pytest.mark.parametrize("signs", [{"listed": 1}, {"device_files": ["nvidiactl", "nvidia3"]}])
def test_a_card_that_torch_cannot_use_is_not_passed_over(machine, signs):
    machine(**signs)
    with pytest.raises(EngineError, match=r"too old \(found version 12020\)\); .*--backend cpu"):
        device()
    assert device("cpu") == "cpu"


def test_the_cpu_serves_where_no_card_is_meant_to(machine, monkeypatch):
    machine(device_files=["nvidiactl"])
    assert device() == "cpu"
    machine(device_files=["nvidia0"], built=False)
    assert device() == "cpu"
    machine(device_files=["nvidia0"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert device() == "cpu"
    machine((8, 0), listed=1)
    assert device() == "cuda"


@pytest.mark.parametrize(("gigabytes", "tokens"), [(24, 2048), (80, 8192)])
def test_a_steps_size_follows_the_cards_memory(monkeypatch, gigabytes, tokens):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (gigabytes << 30,) * 2)
    assert budget.step_tokens(EngineConfig("model"), torch.device("cuda")) == tokens


def test_a_card_drafts_by_lookup_alone():
    kernels, parameters = SimpleNamespace(device=torch.device("cuda")), SimpleNamespace(mixers={})
    config, model = EngineConfig("model"), SimpleNamespace(kernels=kernels, parameters=parameters, spec=())
    assert budget.speculates(config, model) and budget.draft_bytes(config, model) == 0


def test_ranks_are_sent_only_the_pages_in_use():
    messages = []
    ranks = Ranks(connections=[SimpleNamespace(send_bytes=messages.append)])
    for pages in 2, 4096:
        ranks.announce([Span([7], 40, 0, np.ones((1, pages), np.int32))] * 8, list(range(8)))
    assert messages[0] == messages[1]
