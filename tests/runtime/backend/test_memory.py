"""The pages under a cache."""

import re
from pathlib import Path

import pytest

from kvport.backend.memory import HostBuffer

MIB = 1 << 20

pytestmark = pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs huge pages")


def asks_for_huge_pages(address):
    mappings = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    return next("hg" in flags.split() for start, end, flags in mappings if int(start, 16) <= address < int(end, 16))


@pytest.mark.parametrize(("slots", "mib", "huge"), [(1, 5, 4), (1, 4, 4), (1, 1, 0), (2, 5, 0)])
def test_only_whole_huge_pages_of_a_lone_sequence_are_asked_for(slots, mib, huge):
    buffer = HostBuffer((slots, 2, mib * 2048, 64), "float32")
    asked = [asks_for_huge_pages(buffer.address + offset * MIB) for offset in range(slots * mib)]
    assert asked == [True] * huge + [False] * (slots * mib - huge)
    assert buffer.array.nbytes == slots * mib * MIB
