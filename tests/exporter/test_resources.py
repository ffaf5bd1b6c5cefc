"""How much memory an export may count on."""

from types import SimpleNamespace

import psutil
import pytest

from kvport import KvportError
from kvport_exporter.driver import resources
from kvport_exporter.options import ExportOptions

GIB = 1 << 30


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """64 GiB of free memory and 8 of swap, with control groups as given."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GIB))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=8 * GIB))
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)

    def set_up(files):
        for name, contents in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{contents}\n")

    return set_up


VERSION_2 = {"membership": "0::/", "memory.stat": f"anon {GIB}\nfile {2 * GIB}", "memory.max": 4 * GIB}
VERSION_1 = {
    "membership": "5:cpu:/docker/1\n4:memory:/docker/1",
    "memory/memory.stat": f"total_cache {2 * GIB}\ntotal_rss {GIB}",
    "memory/memory.limit_in_bytes": 4 * GIB,
}


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({}, 72),
        (VERSION_2 | {"memory.max": "max"}, 72),
        (VERSION_2 | {"memory.swap.max": 0}, 3),
        (VERSION_2 | {"memory.swap.max": "max"}, 11),
        (VERSION_2 | {"membership": "0::/job", "job/memory.stat": "anon 0", "job/memory.max": "max"}, 11),
        (VERSION_1 | {"memory/memory.memsw.limit_in_bytes": 6 * GIB}, 5),
    ],
)
def test_a_containers_limit_is_seen(machine, files, free):
    machine(files)
    assert resources.free_memory() == free * GIB


def test_an_export_past_the_limit_is_refused(machine, tmp_path):
    machine(VERSION_2 | {"memory.max": GIB + 1000, "memory.swap.max": 0})
    with pytest.raises(KvportError, match="container's limit"):
        resources.require_room(100_000, ExportOptions(precision="int8"), tmp_path)


def test_swap_that_cannot_be_read_counts_as_none(machine, monkeypatch):
    def fail():
        raise RuntimeError("PdhAddEnglishCounterW failed")

    monkeypatch.setattr(psutil, "swap_memory", fail)
    assert resources.free_memory() == 64 * GIB
