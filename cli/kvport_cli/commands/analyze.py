"""Implements `kvport analyze`, which shows the tokens that a model expects after a prompt."""

from __future__ import annotations

from bisect import bisect
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from kvport_cli.flags.placement import model_options
from kvport_cli.flags.prompts import at_most_one, or_piped, prompt_options
from kvport_cli.flags.shared import command, model_argument, option
from kvport_cli.loading import load_model
from kvport_cli.output.terminal import as_json, console, harmless, note, visible, write

if TYPE_CHECKING:
    from kvport.analysis import Analysis, Prediction, ScoredToken
    from kvport.text.tokenizers import Tokenizer

SURPRISE_BOUNDS = (1, 3, 6)  # In nats, between the colours.
SURPRISE_STYLES = ("black on #b7e4c7", "black on #fff3b0", "black on #ffc078", "black on #ff8787")
BAR_WIDTH = 24


@command('kvport analyze model.onnx --prompt "The capital of France is" --top 5')
@model_argument
@prompt_options
@option(
    "--top",
    type=click.IntRange(min=1),
    metavar="N",
    default=10,
    show_default=True,
    help="How many predictions to list.",
)
@option("--json", is_flag=True, help="Print JSON in place of the table.")
@model_options
def analyze(name: str, prompts: list[str], top: int, json: bool, placement: dict[str, Any]) -> None:
    """Show MODEL's most likely next tokens after a prompt, and the surprise of each token of the prompt."""
    from kvport import analysis

    prompt = at_most_one(or_piped(prompts)) or ""
    model = load_model(name, placement)
    found = analysis.analyze(model, prompt, top)
    if found.analyzed_tokens < found.prompt_tokens:
        note(f"The prompt has {found.prompt_tokens:,} tokens. Only the last {found.analyzed_tokens:,} fit the context.")
    if json:
        write(as_json({"model": name, "prompt": prompt, **asdict(found)}))
    else:
        with console() as out:
            _show(out, found, model.tokenizer)


def _show(out: Console, found: Analysis, tokenizer: Tokenizer) -> None:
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
