"""What a plain ONNX Runtime session sees of a file."""

import numpy as np
import onnxruntime
import pytest

import kvport
from kvport.format.model_file import locate
from kvport.harness import Harness
from parity import assert_close, first_pass_feed

IDS = np.array([[5, 17, 20, 3, 9, 11]])
FOR_ONNX_RUNTIME = [{}, {"device": "cuda", "precision": "fp32"}, {"cache": "none"}]


@pytest.mark.parametrize("options", [*FOR_ONNX_RUNTIME, {"standard_ops": True}, {"layout": "folder"}], ids=str)
def test_logits_to_keep_may_be_left_out_and_causes_no_warning(options, exported, capfd):
    path = locate(exported("nanogpt-char", **options))
    capfd.readouterr()
    session = onnxruntime.InferenceSession(path)
    assert capfd.readouterr().err == ""
    feed = first_pass_feed(session.get_inputs(), IDS)
    (every,) = session.run(["logits"], feed)
    expected = kvport.load(path).logits(IDS[0].tolist())
    assert_close(every[0, :, : expected.shape[1]], expected)
    cache = Harness(path).open_cache()
    assert_close(cache.extend([cache.add()], IDS.tolist(), 2)[0], expected[-2:])
    for keep, kept in ((2, 2), (0, 6), (9, 6)) if options in FOR_ONNX_RUNTIME else ():
        assert_close(session.run(["logits"], feed | {"logits_to_keep": np.array([keep])})[0], every[:, -kept:])


def test_unfused_attention_grows_a_past_that_is_too_short_and_ignores_what_follows_a_longer_one(exported):
    path = exported("nanogpt-char", device="cuda", precision="fp32")
    session, expected = onnxruntime.InferenceSession(path), kvport.load(path).logits(IDS[0].tolist())
    feed = first_pass_feed(session.get_inputs(), IDS[:, :5])
    _, *presents = session.run(None, feed)
    names = [name for name in feed if name.startswith("past")]
    step = {"input_ids": IDS[:, 5:], "position_ids": np.array([[5]]), "attention_mask": np.ones((1, 6), np.int64)}
    for spare in (0, 4):
        pasts = [np.pad(one, ((0, 0), (0, 0), (0, spare), (0, 0)), constant_values=np.nan) for one in presents]
        logits, first, *_ = session.run(None, step | dict(zip(names, pasts, strict=True)))
        assert first.shape[2] == max(6, 5 + spare)
        assert_close(logits[0, :, : expected.shape[1]], expected[5:])
