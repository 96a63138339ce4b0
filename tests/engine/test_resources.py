"""Threads and memory follow the cgroup."""

import pytest

from tailrace.models.errors import CheckpointError
from tailrace.server.engine.startup import budget, resources
from tailrace.server.messages import EngineError
from tests.engine.driver import start

# In both, the limits are on the parent of the process's group.
VERSION_2 = {
    "membership": "0::/pod/server\n",
    "pod/server/cpu.max": "max 100000\n",
    "pod/server/memory.max": "max\n",
    "pod/cpu.max": "50000 100000\n",
    "pod/memory.max": "1000\n",
    "pod/memory.current": "990\n",
    "pod/memory.stat": "anon 290\nactive_file 300\ninactive_file 400\n",
}
VERSION_1 = {
    "membership": "5:cpu,cpuacct:/pod/server\n4:memory:/pod/server\n",
    "cpu,cpuacct/pod/server/cpu.cfs_quota_us": "-1\n",
    "cpu,cpuacct/pod/server/cpu.cfs_period_us": "100000\n",
    "cpu,cpuacct/pod/cpu.cfs_quota_us": "100000\n",
    "cpu,cpuacct/pod/cpu.cfs_period_us": "100000\n",
    "memory/pod/memory.limit_in_bytes": "1000\n",
    "memory/pod/memory.usage_in_bytes": "990\n",
    "memory/pod/memory.stat": "active_file 0\ninactive_file 0\ntotal_active_file 0\ntotal_inactive_file 700",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2], ids=["v1", "v2"])
def test_a_quota_limits_the_cores_and_page_cache_counts_as_free(files, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(resources, "CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "MEMBERSHIP", tmp_path / "membership")
    assert (resources.usable_cores(), resources.free_memory()) == (1, 710)


def test_little_memory_drops_the_draft_model_then_caps_the_context_then_refuses(llama, monkeypatch):
    monkeypatch.setattr(budget, "free_memory", lambda: 500_000)
    engine = start(llama, speculation="auto")
    assert engine.drafter.building is None and 32 <= engine.ready.max_model_len < 512
    with pytest.raises(EngineError, match="too few for a context of 512"):
        start(llama, max_model_len=512)
    with pytest.raises(EngineError, match="only 500,000 are free"):
        start(llama, kv_cache_memory_bytes=10**6)
    monkeypatch.setattr(budget, "free_memory", lambda: 1000)
    with pytest.raises(CheckpointError, match="The weights need"):
        start(llama)
