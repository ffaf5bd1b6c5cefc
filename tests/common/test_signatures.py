"""A file's type, by its first bytes."""

import numpy as np
import pytest
import safetensors.numpy

from kvport_common.signatures import FileType, identify


@pytest.mark.parametrize("start", [b"PK", b"\x80\x02", b"\x08\x01\x12"])
def test_a_safetensors_file_whose_header_length_spells_another_signature(start):
    def saved(padding):
        return safetensors.numpy.save({"w": np.zeros(1, np.float32)}, {"note": "x" * padding})

    data = saved(int.from_bytes(start, "little") - int.from_bytes(saved(0)[:8], "little"))
    assert data.startswith(start)
    assert identify(data[:512]) is FileType.SAFETENSORS
