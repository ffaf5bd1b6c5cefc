"""`kvport analyze`."""

from __future__ import annotations

from bisect import bisect
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from rich.table import Column, Table
from rich.text import Text

from kvport_cli.flags.prompts import at_most_one, or_piped, prompt_options
from kvport_cli.flags.shared import model_options, option
from kvport_cli.loading import load_model
from kvport_cli.output.labels import visible
from kvport_cli.output.terminal import as_json, console, harmless, note, write

if TYPE_CHECKING:
    from kvport.analysis import Analysis, Prediction, ScoredToken
    from kvport.text.tokenizers import Tokenizer

SURPRISE_BOUNDS = (1, 3, 6)  # In nats, between the colours.
SURPRISE_STYLES = ("black on #b7e4c7", "black on #fff3b0", "black on #ffc078", "black on #ff8787")
BAR_WIDTH = 24


@click.command()
@click.argument("path", metavar="MODEL", type=click.Path(path_type=Path))
@prompt_options
@option("--top", type=click.IntRange(min=1), metavar="N", default=10, show_default=True, help="Predictions to list.")
@option("--json", is_flag=True, help="Print a record in place of the table.")
@model_options
def analyze(path: Path, prompts: list[str], top: int, json: bool, placement: dict[str, Any]) -> None:
    """Show the next token that MODEL expects after a prompt, and how much each of the prompt's tokens surprised it."""
    from kvport import analysis

    prompt = at_most_one(or_piped(prompts)) or ""
    model = load_model(path, placement)
    found = analysis.analyze(model, prompt, top)
    if found.analyzed_tokens < found.prompt_tokens:
        note(f"The prompt has {found.prompt_tokens:,} tokens. Only the last {found.analyzed_tokens:,} fit the context.")
    if json:
        write(as_json({"model": str(path), "prompt": prompt, **asdict(found)}))
    else:
        _show(found, model.tokenizer)


def _show(found: Analysis, tokenizer: Tokenizer) -> None:
    out = console()
    if found.tokens is None:
        note("The prompt's own tokens get no scores: in this model they depend on what follows them.")
    elif found.perplexity is not None:
        out.print(_coloured(found.tokens, tokenizer), soft_wrap=True)
        if out.color_system:
            out.print(_legend())
        out.print(f"Perplexity: {found.perplexity:,.2f} over {len(found.tokens) - 1:,} tokens\n")
    out.print(f"Entropy of the next token: {found.entropy:.3f} nats")
    out.print(_table(found.top_predictions))


def _coloured(tokens: list[ScoredToken], tokenizer: Tokenizer) -> Text:
    text, decoder = Text(), tokenizer.stream()
    for token in tokens:
        style = "" if token.surprise is None else SURPRISE_STYLES[bisect(SURPRISE_BOUNDS, token.surprise)]
        text.append(harmless(decoder.push(token.token_id)), style)
    return text


def _legend() -> Text:
    names = [f" under {bound} " for bound in SURPRISE_BOUNDS] + [" more "]
    return Text.assemble("\nSurprise in nats: ", *zip(names, SURPRISE_STYLES, strict=True))


def _table(predictions: list[Prediction]) -> Table:
    table = Table(Column("id", justify="right"), "token", Column("probability", justify="right"), "", box=None)
    for each in predictions:
        bar = "█" * round(BAR_WIDTH * each.probability)
        table.add_row(str(each.token_id), Text(visible(each.token)), f"{each.probability:.2%}", bar)
    return table
