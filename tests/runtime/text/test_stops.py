"""Stop strings, however the text is cut into tokens."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvport.text.answer import StopFilter
from toy import reciting

PIECES = st.lists(st.text("abé", max_size=5), max_size=10)
STOPS = st.lists(st.text("abé", min_size=1, max_size=4), max_size=3)


def before_first_stop(text, stops):
    """Read a character at a time, as if each were a token."""
    for end in range(len(text) + 1):
        if ended := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(map(len, ended))], True
    return text, False


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(PIECES, STOPS)
def test_any_cutting_gives_the_text_before_the_first_stop(pieces, stops):
    stopper = StopFilter(stops)
    streamed = "".join(map(stopper.push, pieces)) + stopper.flush()
    assert (streamed, stopper.stopped) == before_first_stop("".join(pieces), stops)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(PIECES, STOPS)
def test_only_the_start_of_a_stop_is_held_back(pieces, stops):
    stopper = StopFilter(stops)
    for piece in pieces:
        stopper.push(piece)
    held = stopper.flush()
    assert not held or any(stop.startswith(held) for stop in stops)


def test_a_stop_inside_one_token():
    assert StopFilter(["ll"]).push("hello") == "he"


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [("<end>", "a <e b 🙂 ", "stop"), ("🙂", "a <e b ", "stop"), ("tail!", "a <e b 🙂 <end> tail", "length")],
)
def test_no_part_of_a_stop_that_spans_tokens_is_streamed(toy, stop, text, reason):
    model = toy(reciting("a <e b 🙂 <end> tail"))
    given = {"stop": stop, "max_new_tokens": 22}
    result = model.generate("x", **given)
    assert (result.text, result.finish_reason) == (text, reason)
    assert "".join(model.stream("x", **given)) == text
