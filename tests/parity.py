"""Comparing an exported file with expected logits, apart from the exporter's own verification."""

import numpy as np
import onnxruntime
import torch

from kvport.backend.session import Session
from kvport.cache import open_cache


def assert_close(found, expected, tolerance=1e-4):
    assert found.shape == expected.shape
    assert np.abs(found - expected).max() <= tolerance * np.abs(expected).max()


def logits_of(module, ids):
    with torch.no_grad():
        return module.eval()(torch.as_tensor(ids)).numpy()


def in_pieces(path, ids, sizes):
    """Logits for one row that is fed in pieces of these sizes, again and again."""
    cache = open_cache(Session(path, threads=1))
    row, found = cache.add(), []
    while len(row.tokens) < len(ids):
        size = sizes[len(found) % len(sizes)]
        found += cache.extend([row], [list(map(int, ids[len(row.tokens) :][:size]))], 0)
    return np.concatenate(found)


def first_pass_feed(graph_inputs, ids, lengths=None):
    """The inputs of a prompt pass, as any caller would make them. Rows are padded on the right."""
    rows, length = ids.shape
    mask = np.arange(length) < np.array(lengths or [length] * rows)[:, None]
    known = {
        "input_ids": ids,
        "attention_mask": mask.astype(np.int64),
        "position_ids": np.tile(np.arange(length), (rows, 1)),
    }
    return {
        port.name: known[port.name]
        if port.name in known
        else np.zeros((rows, port.shape[1], 0, port.shape[3]), np.float32)
        for port in graph_inputs
        if port.name != "logits_to_keep"
    }


def stock_logits(path, ids, lengths=None):
    """Through ONNX Runtime alone."""
    session = onnxruntime.InferenceSession(path)
    return session.run(["logits"], first_pass_feed(session.get_inputs(), ids, lengths))[0]
