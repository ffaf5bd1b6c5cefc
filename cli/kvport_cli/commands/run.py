"""Implements `kvport run`, which continues prompts."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kvport.settings import Settings
from kvport_cli.extras import require
from kvport_cli.flags.placement import generating_model_options
from kvport_cli.flags.prompts import or_piped, prompt_options
from kvport_cli.flags.sampling import note_unused_draft, sampling_options
from kvport_cli.flags.shared import command, model_argument, option
from kvport_cli.inputs import require_own_output
from kvport_cli.loading import load_model
from kvport_cli.output.run_files import new_folder, write_charts, write_text
from kvport_cli.output.samples import Sample, Transcript
from kvport_cli.output.terminal import as_json, note, write

if TYPE_CHECKING:
    from kvport.model import Model
    from kvport.text.prompts import EncodedPrompt

MAX_SAMPLES = 100_000
CHART_CANDIDATES = 10

_output = partial(option, section="Output")


@dataclass
class Request:
    """The options that belong to this command alone."""

    num_samples: int
    chat: bool
    system: str | None
    echo: bool | None
    token_boundary: str
    json: bool
    output: Path | None
    out_dir: Path | None
    chart: str | None
    last_k_tokens: int


@command(
    'kvport run model.onnx --prompt "Once upon a time" --max-new-tokens 60',
    'kvport run owner/name --chat --prompt "Name three rivers."',
    'kvport run model.onnx --prompt "A cat" --num-samples 4 --seed 1 --output samples.json',
)
@model_argument
@prompt_options
@option(
    "--num-samples",
    type=click.IntRange(1, MAX_SAMPLES),
    metavar="N",
    default=1,
    help="Independent samples of each prompt.",
    section="Prompt",
)
@option("--chat", is_flag=True, help="Put the prompt into the model's chat template.", section="Prompt")
@option("--system", help="The system message, with --chat.", section="Prompt")
@_output("--echo/--no-echo", default=None, help="Print the prompt too.  [default: unless --chat or a constraint]")
@_output("--token-boundary", default="", help="Text to print between tokens.")
@_output("--json", is_flag=True, help="Print the settings and samples as JSON, in place of the text.")
@_output(
    "--output",
    "--sample-file",
    "--output-file",
    "output",
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write the samples here: JSON for a .json name, and otherwise the text.",
)
@_output(
    "--out-dir",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep the arguments, samples and charts in a timestamped folder here.",
)
@_output(
    "--chart",
    "--chart-type",
    "chart",
    type=click.Choice(["heatmap", "barchart"]),
    help="Draw each step's best candidates as PNG files.",
)
@_output(
    "--last-k-tokens",
    type=click.IntRange(min=1),
    metavar="N",
    default=10,
    show_default=True,
    help="How many recent tokens a chart shows.",
)
@option("--show-heatmaps", is_flag=True, hidden=True)  # This and the next are sample.py's.
@option("--interactive", is_flag=True, hidden=True)
@sampling_options
@generating_model_options
def run(
    name: str,
    prompts: list[str],
    settings: dict[str, Any],
    placement: dict[str, Any],
    show_heatmaps: bool,
    interactive: bool,
    **options: Any,
) -> None:
    """Continue a prompt with MODEL.

    --prompt and --prompt-file may be repeated. With neither, the prompt is what is piped in, or else empty.
    A sampling setting that is left out takes the file's default. Text goes to stdout, and all else to stderr.
    """
    request = Request(**options)
    if show_heatmaps:
        request.chart = request.chart or "heatmap"
    _check(request, settings, interactive)
    note_unused_draft(settings, placement)
    if request.output:
        require_own_output(request.output, Path(name), placement.get("draft"))
    if interactive:
        from kvport_cli.commands.chat import talk

        talk(name, placement, prompts, request.system, settings)
    else:
        prompts = or_piped(prompts)
        _sample(load_model(name, placement), name, prompts, settings, request)


def _check(request: Request, settings: dict[str, Any], interactive: bool) -> None:
    """Refuse what is wrong whatever the model, before the wait for it to load."""
    Settings.resolve({}, **settings)
    if request.system is not None and not (request.chat or interactive):
        raise click.UsageError("--system needs --chat.")
    if interactive and (request.json or request.output or request.out_dir or request.chart):
        raise click.UsageError("--interactive writes no record, files or charts. Leave out those options.")
    if request.chart:
        require("charts", "--chart")


def _sample(model: Model, name: str, prompts: list[str], given: dict[str, Any], request: Request) -> None:
    settings = Settings.resolve(model.info.defaults, **given)
    encoded = [_encode(model, prompt, settings, request) for prompt in prompts]
    pairs = zip(prompts, encoded, strict=True)
    samples = [Sample(prompt, own.ids) for prompt, own in pairs for _ in range(request.num_samples)]
    echo = not (request.chat or settings.constrained) if request.echo is None else request.echo
    transcript = Transcript(samples, model.tokenizer, echo=echo, boundary=request.token_boundary)
    _generate(model, encoded, samples, request, transcript.advance)
    seed = samples[0].record()["seed"]  # The seeds of the other samples follow from it.
    record = {
        "model": name,
        "device": model.device,
        "precision": model.info.precision,
        "seed": seed,
        "settings": settings.model_dump(mode="json") | {"seed": seed},
        "samples": [sample.record() for sample in samples],
    }
    _save(model, samples, transcript.text, record, request)
    if request.json:
        write(as_json(record))


def _encode(model: Model, prompt: str, settings: Settings, request: Request) -> EncodedPrompt:
    from kvport.conversation import chat_prompt
    from kvport.text.prompts import encode_prompt

    given = chat_prompt([{"role": "user", "content": prompt}], request.system) if request.chat else prompt
    return encode_prompt(given, settings, model.tokenizer, model.info)


def _generate(
    model: Model, prompts: list[EncodedPrompt], samples: list[Sample], request: Request, new_text: Callable[[], str]
) -> None:
    top, told = CHART_CANDIDATES if request.chart else None, set()
    with closing(model.events_of(prompts, n=request.num_samples, top=top)) as events:
        for event in events:
            samples[event.prompt_index].events.append(event)
            if event.notice and event.notice not in told:
                note(f"\n{event.notice}" if sys.stdout.isatty() else event.notice)  # Not on the text's own line.
                told.add(event.notice)
            if (text := new_text()) and not request.json:
                write(text)


def _save(model: Model, samples: list[Sample], text: str, record: dict[str, Any], request: Request) -> None:
    if request.output:
        write_text(request.output, as_json(record) if request.output.suffix.lower() == ".json" else text)
    if not (request.out_dir or request.chart):
        return
    folder = new_folder(request.out_dir or Path())
    if request.out_dir:
        write_text(folder / "args.json", as_json(_arguments(samples, record, request)))
        write_text(folder / "samples.json", as_json(record))
        write_text(folder / "samples.txt", text)
    if request.chart:
        write_charts(request.chart, samples, model.tokenizer, request.last_k_tokens, folder)
    note(f"Saved in {folder}")


def _arguments(samples: list[Sample], record: dict[str, Any], request: Request) -> dict[str, Any]:
    """Collect all that it takes to repeat the run, with the defaults and the seed filled in."""
    own = {name: str(value) if isinstance(value, Path) else value for name, value in vars(request).items()}
    prompts = [sample.prompt for sample in samples[:: request.num_samples]]
    return {"model": record["model"], "device": record["device"], "prompts": prompts, **record["settings"], **own}
