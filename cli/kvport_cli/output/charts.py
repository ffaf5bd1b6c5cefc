"""Draws the most likely tokens at each decode step of a sample."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib import font_manager, style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from kvport_cli.output.terminal import visible
from kvport_common.files import written_whole

if TYPE_CHECKING:
    from kvport.text.generation import Event
    from kvport.text.tokenizers import Tokenizer

STEPS_PER_PAGE = 32
FONT = "DejaVu Sans Mono"  # Comes with matplotlib, so the pictures are the same everywhere.
STYLE = ["default", {"font.family": FONT, "font.size": 9, "text.parse_math": False, "savefig.dpi": 110}]
CHOSEN, OTHER = "#e8590c", "#6baed6"
CELL_CHARACTERS, RECENT_CHARACTERS, TITLE_CHARACTERS = 11, 44, 80


@dataclass(frozen=True)
class Choice:
    """A candidate token at one step."""

    label: str
    probability: float
    chosen: bool


@dataclass(frozen=True)
class Step:
    """One decode step: the recent text, and the candidates for the next token."""

    number: int
    recent: str
    choices: list[Choice]
    """The best candidates in order, then the chosen token if it is not among them."""


def steps_of(tokenizer: Tokenizer, prompt: Sequence[int], events: Sequence[Event], last_k_tokens: int) -> list[Step]:
    """Collect the steps of one sample from its events, which `Model.events` gave with `top`."""
    ids = list(prompt)
    steps: list[Step] = []
    for event in events:
        if event.token_id is None or event.logprob is None:
            continue
        logprobs = dict(event.top) | {event.token_id: event.logprob}
        choices = [
            Choice(_legible(tokenizer.label(token)), math.exp(logprob), token == event.token_id)
            for token, logprob in logprobs.items()
        ]
        start = max(0, len(ids) - last_k_tokens)
        decoder = tokenizer.stream(ids[max(0, start - 8) : start])
        steps.append(Step(len(steps) + 1, _legible("".join(map(decoder.push, ids[start:]))), choices))
        ids.append(event.token_id)
    return steps


def save_charts(kind: str, steps: list[Step], folder: Path, prefix: str = "") -> list[Path]:
    """Write a heatmap's pages, or a bar chart for each step."""
    paths = []
    with style.context(STYLE):  # type: ignore[arg-type]
        for name, figure in _figures(kind, steps):
            paths.append(folder / f"{prefix}{name}.png")
            with written_whole(paths[-1]) as draft:
                figure.savefig(draft)
    return paths


def _figures(kind: str, steps: list[Step]) -> Iterator[tuple[str, Figure]]:
    if kind == "barchart":
        yield from ((f"barchart-{step.number:04d}", barchart(step)) for step in steps)
        return
    for page, start in enumerate(range(0, len(steps), STEPS_PER_PAGE), 1):
        name = "heatmap" if len(steps) <= STEPS_PER_PAGE else f"heatmap-{page:03d}"
        yield name, heatmap(steps[start : start + STEPS_PER_PAGE])


def heatmap(steps: list[Step]) -> Figure:
    """Draw a row for each step, and a column for each rank."""
    ranks = min(len(step.choices) for step in steps)
    columns = max(len(step.choices) for step in steps)
    grid = np.full((len(steps), columns), np.nan)
    for row, step in enumerate(steps):
        grid[row, : len(step.choices)] = [choice.probability for choice in step.choices]
    recents = [_tail(step.recent, RECENT_CHARACTERS) for step in steps]
    # In inches. The margins are set by hand, as a layout engine would measure every cell's text.
    left, right, top, bottom = 0.75 + 0.076 * max(map(len, recents)), 0.2, 0.8, 0.15
    width, height = left + max(0.88 * columns, 6) + right, top + 0.4 * len(steps) + bottom
    figure = Figure(figsize=(width, height))
    axes = figure.add_axes((left / width, bottom / height, 1 - (left + right) / width, 1 - (top + bottom) / height))
    axes.pcolormesh(np.sqrt(grid), cmap="Blues", vmin=0, vmax=1, edgecolors="white", linewidth=1)
    axes.invert_yaxis()
    for row, step in enumerate(steps):
        for column, choice in enumerate(step.choices):
            _draw_cell(axes, row, column, choice)
    names = [str(rank + 1) if rank < ranks else "lower" for rank in range(columns)]
    axes.set_xticks(np.arange(columns) + 0.5, names)
    numbered = [f"{recent} {step.number:>4}" for recent, step in zip(recents, steps, strict=True)]
    axes.set_yticks(np.arange(len(steps)) + 0.5, numbered)
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.set_frame_on(False)
    axes.set_title("Candidates by rank at each step. The chosen token is framed.", loc="left", pad=22, fontsize=11)
    return figure


def _draw_cell(axes: Axes, row: int, column: int, choice: Choice) -> None:
    text = f"{_head(choice.label, CELL_CHARACTERS)}\n{_percent(choice.probability)}"
    colour = "white" if choice.probability > 0.4 else "black"
    axes.text(column + 0.5, row + 0.52, text, ha="center", va="center", color=colour, fontsize=8.5)
    if choice.chosen:
        corner = (column + 0.02, row + 0.04)
        axes.add_patch(Rectangle(corner, 0.96, 0.92, fill=False, edgecolor=CHOSEN, linewidth=2.2, zorder=2))


def barchart(step: Step) -> Figure:
    """Draw a bar for each candidate of one step."""
    figure = Figure(figsize=(8, 4.5))
    axes = figure.add_axes((0.22, 0.12, 0.74, 0.72))
    places = np.arange(len(step.choices))
    probabilities = [choice.probability for choice in step.choices]
    bars = axes.barh(places, probabilities, color=[CHOSEN if choice.chosen else OTHER for choice in step.choices])
    labels = [_percent(choice.probability) + (" chosen" if choice.chosen else "") for choice in step.choices]
    axes.bar_label(bars, labels, padding=4)
    axes.set_yticks(places, [_head(choice.label, 20) for choice in step.choices])
    axes.invert_yaxis()
    axes.set(xlim=(0, 1.25 * max(probabilities)), xlabel="probability")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"Step {step.number}, after\n{_tail(step.recent, TITLE_CHARACTERS)}", fontsize=11)
    return figure


def _percent(probability: float) -> str:
    return f"{probability:.1%}" if probability >= 0.0005 else "<0.1%"


def _head(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def _tail(text: str, length: int) -> str:
    return text if len(text) <= length else "…" + text[1 - length :]


def _legible(text: str) -> str:
    return visible(text, lambda character: character.isprintable() and ord(character) in _glyphs())


@cache
def _glyphs() -> frozenset[int]:
    path = font_manager.findfont(font_manager.FontProperties(family=FONT))
    return frozenset(font_manager.get_font(path).get_charmap())
