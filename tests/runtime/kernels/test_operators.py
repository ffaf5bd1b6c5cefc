"""Each kernel against its own body, which a stock ONNX Runtime runs. `test_builds.py` repeats this on other builds."""

import os
import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from onnx import helper

from kvport import kernels

# By its path, as importing the exporter would import torch, which is slow under a sanitizer or an emulator.
functions = runpy.run_path(str(Path(__file__).parents[3] / "exporter/kvport_exporter/onnx/kernel_bodies.py"))[
    "functions"
]
LIBRARY = os.environ.get("KERNELS_UNDER_TEST", str(kernels.LIBRARY))
NARROW = [ml_dtypes.bfloat16, np.float16]
PLAIN = {"kv_num_heads": 1, "do_rotary": 0, "scale": 0.3, "softcap": 0.0, "local_window_size": -1}


@pytest.fixture(params=["best", "avx2"], autouse=True)
def instruction_set(request, monkeypatch):
    monkeypatch.setenv(kernels.SWITCH, request.param)


def run(operator, feed, *, library=True, threads=2, in_place=False, **attributes):
    """Run one node with the library, or else as its body. 16-bit inputs are stored as weights, and the rest is fed."""
    weights = {name: x for name, x in feed.items() if x.dtype.itemsize == 2}
    feed = {name: x for name, x in feed.items() if name not in weights}
    outputs = {"y": np.dtype(np.float32)} | {f"new_{name}": feed[name].dtype for name in ("k", "v") if name in feed}
    graph = helper.make_graph(
        [helper.make_node(operator, [*feed, *weights], list(outputs), domain=kernels.DOMAIN, **attributes)],
        "test",
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim)
            for n, x in feed.items()
        ],
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(dtype), None)
            for n, dtype in outputs.items()
        ],
        [
            helper.make_tensor(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape, x.tobytes(), raw=True)
            for n, x in weights.items()
        ],
    )
    opsets = [helper.make_opsetid(*pair) for pair in (("", 21), ("com.microsoft", 1), (kernels.DOMAIN, 1))]
    bodies = [] if library else functions([operator], 21)  # So a kernel that is not found is an error.
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10, functions=bodies)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.enable_cpu_mem_arena = False  # It would hide an overrun from the address sanitizer.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if library:
        options.register_custom_ops_library(LIBRARY)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    binding = session.io_binding()
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x.copy()) for name, x in feed.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for name in outputs:
        if in_place and name != "y":
            binding.bind_ortvalue_output(name, values[name.removeprefix("new_")])
        else:
            binding.bind_output(name)
    session.run_with_iobinding(binding)
    return [x.copy() for x in binding.copy_outputs_to_cpu()]


def normal(draw, *shape):
    return draw.standard_normal(shape, np.float32)


@pytest.mark.parametrize("dtype", NARROW)
def test_products(dtype):
    draw = np.random.default_rng(0)
    for rows in [*range(15), 25, 100]:
        depth, panels = draw.choice([1, 7, 64, 100, 512]), draw.integers(1, 6)
        feed = {"x": normal(draw, 1, rows, depth), "panels": normal(draw, panels, depth, kernels.PANEL).astype(dtype)}
        (found,), (expected,) = (
            run("MatMul16", feed, threads=int(draw.integers(1, 5))),
            run("MatMul16", feed, library=False),
        )
        np.testing.assert_allclose(found, expected, rtol=0, atol=3e-7 * depth)


@pytest.mark.parametrize("dtype", NARROW)
def test_every_16_bit_value_is_read_exactly(dtype):
    panels = np.arange(1 << 16, dtype=np.uint16).view(dtype).reshape(-1, 1, kernels.PANEL)
    expected = panels.astype(np.float32).ravel()
    np.testing.assert_array_equal(run("MatMul16", {"x": np.ones(1, np.float32), "panels": panels})[0], expected)
    np.testing.assert_array_equal(run("Gather16", {"ids": np.arange(1 << 16), "panels": panels})[0][:, 0], expected)


@pytest.mark.parametrize("dtype", NARROW)
def test_lookups(dtype):
    draw = np.random.default_rng(1)
    feed = {"ids": draw.integers(96, size=(2, 40)), "panels": normal(draw, 3, 19, kernels.PANEL).astype(dtype)}
    np.testing.assert_array_equal(run("Gather16", feed)[0], run("Gather16", feed, library=False)[0])


def test_swiglu():
    draw = np.random.default_rng(8)
    for rows, width in [(0, 4), (1, 1), (1, 1536), (3, 7), (5, 33), (90, 500), (3, 20000)]:
        feed = {"x": 4 * normal(draw, 2, rows, 2 * width)}
        found = run("SwiGLU", feed, threads=int(draw.integers(1, 5)))[0]
        assert found.shape == (2, rows, width)
        np.testing.assert_allclose(found, run("SwiGLU", feed, library=False)[0], rtol=1e-5, atol=1e-4)
        gate, up = np.split(feed["x"].astype(np.float64), 2, -1)
        np.testing.assert_allclose(found, gate / (1 + np.exp(-gate)) * up, rtol=1e-6)


def test_swiglu_at_the_extremes():
    gates = np.float32([0, -100, 100, -1e30, 1e30, np.inf, -np.inf, np.nan])
    found = run("SwiGLU", {"x": np.concatenate([gates, np.ones_like(gates)])})[0]
    np.testing.assert_array_equal(found, np.float32([0, 0, 100, 0, 1e30, np.inf, np.nan, np.nan]))


def attention_case(draw, int8, pasts, length, spare=0):
    """Draw an attention node and its inputs. Positions past a sequence's end hold NaN, as an unused slot may."""
    kv_heads, group = draw.integers(1, 4), draw.choice([1, 3, 4, 17])
    width, total, batch = draw.choice([16, 48, 64] if int8 else [8, 16, 40, 64, 128]), max(pasts) + length, len(pasts)
    cache = normal(draw, 2, batch, kv_heads, max(pasts) + spare, width)
    for sequence, past in enumerate(pasts):
        cache[:, sequence, :, past:] = 0 if int8 else np.nan
    keys, values = (cache * 30).clip(-127, 127).astype(np.int8) if int8 else cache
    feed = {"qkv": normal(draw, batch, length, kv_heads * (group + 2) * width), "k": keys, "v": values}
    feed |= {"last": np.array(pasts, np.int32) + np.int32(length - 1), "total": np.array(total, np.int32)}
    if int8:
        feed |= {name: draw.uniform(0.015, 0.04, (1, kv_heads, 1, width)).astype(np.float32) for name in ("ks", "vs")}
    if rotates := bool(width % 16 == 0 and draw.integers(3)):
        angles = normal(draw, total, draw.choice([8, width // 2]))
        feed |= {"cos": np.cos(angles), "sin": np.sin(angles)}
    attributes = {"num_heads": int(kv_heads * group), "kv_num_heads": int(kv_heads), "do_rotary": int(rotates)}
    attributes |= {"scale": float(draw.choice([0.05, 0.3])), "softcap": float(draw.choice([0, 0, 2, 30]))}
    attributes["local_window_size"] = int(draw.choice([-1, -1, 1, 5, 130]))
    return "CachedAttentionInt8" if int8 else "CachedAttention", feed, attributes


PASSES = [([0], 1), ([0, 0], 9), ([0], 150), ([5], 1), ([127], 2), ([300], 4), ([200], 70), ([3, 400, 128], 1)]


@pytest.mark.parametrize("int8", [False, True], ids=["float32", "int8"])
@pytest.mark.parametrize(("pasts", "length"), PASSES, ids=str)
def test_attention(pasts, length, int8):
    draw = np.random.default_rng([*pasts, length])
    for in_place in (False, True, True):
        operator, feed, attributes = attention_case(draw, int8, pasts, length, spare=length + 3 if in_place else 0)
        found = run(operator, feed, in_place=in_place, threads=int(draw.integers(1, 5)), **attributes)
        expected = run(operator, feed, library=False, in_place=in_place, **attributes)
        assert [x.shape for x in found] == [x.shape for x in expected]
        # A key that lies between two codes may round either way.
        np.testing.assert_allclose(found[0], expected[0], rtol=0, atol=2e-2 if int8 else 3e-5)
        assert np.abs(found[0] - expected[0]).mean() < 1e-4
        for sequence, past in enumerate(pasts):
            for ours, theirs in zip(found[1:], expected[1:], strict=True):
                used = np.s_[sequence, :, : past + length]
                np.testing.assert_allclose(ours[used], theirs[used], rtol=0, atol=1 if int8 else 1e-6)


@pytest.mark.parametrize("change", [{"scale": 0.0}, *({"softcap": cap} for cap in (-3.0, 1e-3, 1e4, 1e9))], ids=str)
def test_extreme_scales_and_soft_caps(change):
    operator, feed, attributes = attention_case(np.random.default_rng(5), False, [200], 3)
    attributes |= {"local_window_size": -1} | change
    expected = run(operator, feed, library=False, **attributes)[0]
    np.testing.assert_allclose(run(operator, feed, **attributes)[0], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("window", [-1, 2])
@pytest.mark.parametrize("lengths", [[9, 4, 1], [3, 140, 129]], ids=str)
def test_the_padding_of_prompts_is_not_attended_to(lengths, window):
    operator, feed, attributes = attention_case(np.random.default_rng(lengths), False, [0, 0, 0], max(lengths))
    feed["last"], attributes["local_window_size"] = np.int32(lengths) - 1, window
    is_real = np.arange(max(lengths)) < np.c_[lengths]
    assert np.isfinite(run(operator, feed, **attributes)[0]).all()
    expected = run(operator, feed, library=False, **attributes)[0]
    feed["qkv"][~is_real] = np.nan
    np.testing.assert_allclose(run(operator, feed, **attributes)[0][is_real], expected[is_real], rtol=0, atol=3e-5)


@pytest.mark.parametrize("window", [-1, 2])
@pytest.mark.parametrize("length", [4, 100])
def test_a_ragged_batch_of_several_tokens(length, window):
    """The body takes these only a sequence at a time. With the window, some rows see no key of a segment."""
    pasts = [126, 1, 255]
    operator, feed, attributes = attention_case(np.random.default_rng(length), False, pasts, length)
    attributes["local_window_size"] = window
    found = run(operator, feed, **attributes)[0]
    for sequence, past in enumerate(pasts):
        alone = feed | {name: feed[name][[sequence]] for name in ("qkv", "last")}
        alone |= {name: feed[name][[sequence], :, :past] for name in "kv"} | {"total": np.array(past + length, "i4")}
        expected = run(operator, alone, library=False, **attributes)[0]
        np.testing.assert_allclose(found[[sequence]], expected, rtol=0, atol=3e-5)
        np.testing.assert_array_equal(found[[sequence]], run(operator, alone, **attributes)[0])


def test_int8_codes_are_the_bodys_at_ties_and_limits():
    scales = np.random.default_rng(6).uniform(0.01, 0.04, (1, 1, 1, 16)).astype(np.float32)
    values = np.float32([*np.arange(-130.5, 131), 1e12, -1e12, np.inf, -np.inf])[:, None] * scales[0]
    length, empty = values.shape[1], np.zeros((1, 1, 0, 16), np.int8)
    feed = {"qkv": np.tile(values, 3), "k": empty, "v": empty, "last": np.int32([length - 1])}
    feed |= {"total": np.array(length, np.int32), "ks": scales, "vs": scales}
    attributes = PLAIN | {"num_heads": 1}
    found, expected = (run("CachedAttentionInt8", feed, library=used, **attributes)[1:] for used in (True, False))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("width", [1, 5, 33])
def test_heads_that_fill_no_whole_vector(width):
    """The body takes only multiples of 8, so it gets the same heads padded with zeros."""
    draw = np.random.default_rng(width)
    heads = {"qkv": normal(draw, 1, 2, 4, width)} | {name: normal(draw, 1, 1, 130, width) for name in "kv"}
    attributes = PLAIN | {"num_heads": 2}

    def attended(padding, library):
        feed = {name: np.pad(x, [(0, 0)] * 3 + [(0, padding)]) for name, x in heads.items()}
        feed |= {"qkv": feed["qkv"].reshape(1, 2, -1), "last": np.int32([131]), "total": np.array(132, np.int32)}
        return run("CachedAttention", feed, library=library, **attributes)[0].reshape(4, -1)[:, :width]

    np.testing.assert_allclose(attended(0, True), attended(-width % 8, False), rtol=0, atol=1e-5)


def test_a_row_does_not_depend_on_its_pass_or_on_the_threads():
    draw = np.random.default_rng(2)
    feed = {"x": normal(draw, 30, 512), "panels": normal(draw, 3, 512, kernels.PANEL).astype(NARROW[0])}
    np.testing.assert_array_equal(
        run("MatMul16", feed)[0][7:8], run("MatMul16", feed | {"x": feed["x"][7:8]}, threads=1)[0]
    )
    for _ in range(4):
        operator, feed, attributes = attention_case(draw, False, [0], 300)
        whole, keys, values = run(operator, feed, **attributes)
        step = {
            "qkv": feed["qkv"][:, 290:291],
            "k": keys,
            "v": values,
            "last": np.int32([290]),
            "total": np.array(291, np.int32),
        }
        np.testing.assert_array_equal(run(operator, feed | step, threads=3, **attributes)[0], whole[:, 290:291])


@pytest.mark.parametrize("softcap", [0.0, 30.0])
def test_nan_is_not_hidden(softcap):
    operator, feed, attributes = attention_case(np.random.default_rng(3), False, [200], 1)
    feed["k"][:, :, 3] = np.nan
    assert np.isnan(run(operator, feed, **attributes | {"local_window_size": -1, "softcap": softcap})[0]).all()


@pytest.mark.parametrize(
    ("operator", "feed", "reason"),
    [
        ("MatMul16", {"x": np.ones((2, 5), np.float32), "panels": np.ones((1, 4, 32), np.float16)}, "as wide"),
        ("MatMul16", {"x": np.ones((2, 4), np.float32), "panels": np.ones((1, 4, 16), np.float16)}, "panels"),
        ("MatMul16", {"x": np.ones((2, 4), np.float32), "panels": np.ones((1, 4, 32), np.int8)}, "16 bits"),
        ("MatMul16", {"x": np.ones((1,) * 9, np.float32), "panels": np.ones((1, 1, 32), np.float16)}, "many axes"),
        *(("SwiGLU", {"x": np.ones(shape, np.float32)}, "two halves") for shape in [(), (2, 0), (2, 3)]),
        ("Gather16", {"ids": np.array([32]), "panels": np.ones((1, 4, 32), np.float16)}, "out of range"),
        ("Gather16", {"ids": np.array([-1]), "panels": np.ones((1, 4, 32), np.float16)}, "out of range"),
    ],
)
def test_bad_products_are_refused(operator, feed, reason):
    with pytest.raises(RuntimeError, match=reason):
        run(operator, feed)


def test_do_rotary_is_0_or_1():
    """The body would take any other number as 0."""
    operator, feed, attributes = attention_case(np.random.default_rng(7), False, [2], 1)
    with pytest.raises(Exception, match="neither 0 nor 1"):
        run(operator, feed, **attributes | {"do_rotary": 2})


def test_damaged_attention_is_refused_or_stays_in_bounds():
    """Under the address sanitizer, this shows that no size or index reaches past a tensor."""
    draw, refused = np.random.default_rng(4), 0
    for _ in range(120):
        operator, feed, attributes = attention_case(draw, bool(draw.integers(2)), [6, 2], 1, spare=draw.integers(3))
        name = draw.choice([*feed, "num_heads", "kv_num_heads", "do_rotary", "local_window_size"])
        if name in attributes:
            attributes[name] = int(draw.choice([-2, 0, 1, 5, 1 << 40]))
        elif name in ("last", "total"):
            feed[name] = np.full_like(feed[name], draw.choice([-(1 << 31), -1, 0, 7, 9, 1000]))
        else:
            axis = draw.integers(feed[name].ndim)
            feed[name] = feed[name].take(np.arange(draw.choice([0, feed[name].shape[axis] // 2])), axis)
        try:
            shape = run(operator, feed, **attributes)[0].shape
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base.
            assert "ONNXRuntimeError" in str(error) or "Error in execution" in str(error)
            refused += 1
        else:
            assert shape[:2] == feed["qkv"].shape[:2]
    assert 80 < refused < 120
