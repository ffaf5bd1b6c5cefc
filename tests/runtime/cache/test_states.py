"""Every kind of state, against the same model computed without any."""

import random

import numpy as np
import psutil
import pytest

from kvport import KvportError, ModelFileError
from kvport.backend import binding, memory
from kvport.backend.session import OutOfMemoryError, Session, ort
from kvport.cache import buffers, open_cache
from kvport.cache.base import Slot
from kvport.format.manifest import State
from parity import assert_close
from state_files import FIXED, HYBRID, reference, write_state_file

KINDS = [("window",), ("recurrent",), ("counter",), ("growing",), FIXED, HYBRID]


@pytest.fixture
def cache_of(tmp_path):
    return lambda parts, **facts: open_cache(Session(write_state_file(tmp_path / "m.onnx", parts, **facts), threads=1))


@pytest.fixture
def on_a_device(monkeypatch):
    """A GPU's buffers, which are reached through ONNX Runtime alone, with the CPU standing in for it."""
    monkeypatch.setattr(buffers, "allocate", memory.DeviceBuffer)


@pytest.fixture
def tokens_computed(monkeypatch):
    counts, run = [], binding.Binding.run

    def counting(self, tokens, pasts, keep):
        counts.append(sum(map(len, tokens)))
        return run(self, tokens, pasts, keep)

    monkeypatch.setattr(binding.Binding, "run", counting)
    return counts


def text(length, seed=0):
    return list(random.Random(seed).randbytes(length))


def extend_and_check(cache, slots, tokens, parts):
    expected = [reference(slot.tokens + new, parts)[-len(new) :] for slot, new in zip(slots, tokens, strict=True)]
    for found, wanted in zip(cache.extend(slots, tokens, 0), expected, strict=True):
        assert_close(found, wanted)


def do_anything(cache, parts, steps):
    chance, slots, snapshots = random.Random(1), [], []
    for _ in range(steps):
        if len(slots) < 5:
            slots.append(cache.add())
        slot, action = chance.choice(slots), chance.randrange(7)
        if action == 0:
            cache.trim(slot, chance.randint(0, len(slot.tokens)))
        elif action == 1:
            cache.checkpoint_state(slot)
        elif action == 2:
            cache.plan_checkpoint(slot, len(slot.tokens) + chance.randint(1, 4))
        elif action == 3:
            snapshots.append(cache.save(slot))
        elif action == 4 and snapshots:
            snapshot = chance.choice(snapshots)
            cache.restore(slot, snapshot, max(len(snapshot.tokens) - chance.choice([0, 0, 1, 5]), 0))
        elif action == 5:
            cache.remove(slot)
            slots.remove(slot)
        chosen = [slot for slot in slots if chance.random() < 0.6]
        extend_and_check(cache, chosen, [text(chance.choice([1, 1, 1, 6]), chance.random()) for _ in chosen], parts)


@pytest.mark.parametrize("parts", KINDS, ids="+".join)
def test_sequences_that_come_go_and_are_trimmed_at_random(cache_of, parts):
    do_anything(cache_of(parts), parts, 150)


def test_the_same_in_a_devices_memory(cache_of, on_a_device):
    do_anything(cache_of(HYBRID), HYBRID, 100)


def test_the_same_one_sequence_to_a_pass(cache_of):
    do_anything(cache_of(HYBRID, batched=False), HYBRID, 50)


def test_a_long_prompt_goes_in_chunks_while_the_buffers_grow(cache_of, tokens_computed):
    cache = cache_of(HYBRID)
    slots = [cache.add(), cache.add()]
    tokens_computed.clear()
    for lengths in ([3, 200], [1, 600], [1, 1]):
        extend_and_check(cache, slots, [text(length) for length in lengths], HYBRID)
    assert (max(tokens_computed), sum(tokens_computed)) == (256, 806)


def test_a_trim_computes_only_from_the_last_checkpoint(cache_of, tokens_computed):
    cache = cache_of(HYBRID)
    slot = cache.add()
    cache.plan_checkpoint(slot, 20)
    cache.extend([slot], [text(40)])
    cache.checkpoint_state(slot)
    cache.extend([slot], [text(9)])
    for length, again in [(43, 3), (40, 0), (25, 5), (19, 19)]:
        cache.trim(slot, length)
        tokens_computed.clear()
        extend_and_check(cache, [slot], [[7]], HYBRID)
        assert sum(tokens_computed) == again + 1


def test_a_slot_keeps_no_trace_of_a_sequence_that_overflowed(cache_of):
    cache = cache_of(HYBRID)
    other, slot = cache.add(), cache.add()
    cache.extend([other, slot], [text(5), text(30)])
    for buffer in [*cache._fixed.buffers, *cache._growing.buffers]:
        buffer.array[slot.index] = np.nan if buffer.dtype.kind == "f" else 1
    cache.remove(slot)
    extend_and_check(cache, [other, cache.add()], [[1], [2]], HYBRID)


@pytest.mark.parametrize("trimmed", [False, True], ids=["on new tokens", "on tokens that are computed again"])
def test_a_pass_that_fails_after_writing_its_state_changes_nothing(cache_of, monkeypatch, trimmed):
    cache = cache_of(HYBRID)
    slots = [cache.add(), cache.add()]
    cache.extend(slots, [text(300), text(300, 1)])
    for slot in slots if trimmed else ():
        cache.trim(slot, 299)
    run = cache.session.graph.run_with_iobinding

    def failing(bound):
        run(bound)
        raise RuntimeError("a kernel failed")

    with monkeypatch.context() as patch, pytest.raises(ModelFileError, match="a kernel failed"):
        patch.setattr(cache.session.graph, "run_with_iobinding", failing)
        cache.extend(slots, [[1], [2]])
    extend_and_check(cache, slots, [[3], [4]], HYBRID)


def test_our_own_bug_is_not_blamed_on_the_file(cache_of, monkeypatch):
    cache = cache_of(FIXED)
    monkeypatch.setattr(binding.Binding, "_feed", lambda *_: len(None))
    with pytest.raises(TypeError):
        cache.extend([cache.add()], [[1]])


@pytest.mark.parametrize("allocations", range(6))
def test_a_device_that_fills_up_while_the_cache_grows_harms_no_other_sequence(cache_of, monkeypatch, allocations):
    cache, left = cache_of(HYBRID), [99]

    def allocate(session, shape, dtype):
        left[0] -= 1
        if left[0] < 0:
            raise RuntimeError("CUDA failure 2: out of memory")
        return memory.DeviceBuffer(session, shape, dtype)

    monkeypatch.setattr(buffers, "allocate", allocate)
    slots = [cache.add(), cache.add()]
    cache.extend(slots, [text(9), text(4)])
    left[0] = allocations
    with pytest.raises(RuntimeError, match="out of memory"):
        cache.extend([cache.add()], [text(400)])
    extend_and_check(cache, slots, [[3], [4]], HYBRID)


def test_memory_that_cannot_be_had_is_a_clear_error(cache_of):
    with pytest.raises(OutOfMemoryError, match="Out of memory on cpu"):
        memory.allocate(cache_of(FIXED).session, (1 << 20, 1 << 20, 1 << 10, 8), "float32")


def test_saving_a_prefix_takes_only_that_prefix_from_the_device(cache_of, on_a_device, monkeypatch):
    cache = cache_of(HYBRID)
    short, long = cache.add(), cache.add()
    cache.extend([short, long], [text(20), text(900)])
    copied, to_host = [], ort.OrtValue.numpy
    monkeypatch.setattr(ort.OrtValue, "numpy", lambda value: copied.append(to_host(value)) or copied[-1])
    cache.save(short)
    assert sum(array.nbytes for array in copied) == cache.manifest.state_bytes(20)


@pytest.mark.skipif(not psutil.LINUX, reason="counts Linux's resident pages")
def test_one_long_sequence_beside_short_ones_takes_what_they_need(cache_of):
    state = State(input="past", output="present", heads=4, width=512)
    growing, process = buffers.GrowingBuffers(cache_of(FIXED).session, [state] * 2), psutil.Process()
    slots = [Slot(index=index, computed=1000 if index == 0 else 20) for index in range(16)]
    values, before = [np.ones((4, 1000, 512), np.float32)] * 2, process.memory_info().rss
    growing.grow(16, 1024, [])
    for slot in slots:
        growing.restore(slot, values)
    growing.grow(16, 2048, slots)
    assert process.memory_info().rss - before < 1.2 * 2 * state.nbytes(1300)
    growing.reset(slots[0])
    assert process.memory_info().rss - before < 2 * 2 * state.nbytes(300)


def test_only_an_unbounded_model_goes_past_its_context(cache_of):
    cache = cache_of(FIXED, context_length=16)
    extend_and_check(cache, [cache.add()], [text(300)], FIXED)
    cache = cache_of(HYBRID, context_length=16)
    with pytest.raises(KvportError, match="17 tokens and this model holds 16"):
        cache.extend([cache.add()], [text(17)])
