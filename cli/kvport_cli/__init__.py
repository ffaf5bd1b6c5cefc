"""Defines the `kvport` command. It stands above the runtime and the exporter, and imports each only when needed."""

from importlib import import_module
from typing import Any, cast

import click

from kvport_cli.output.terminal import harmless, set_up_streams
from kvport_common.errors import KvportError

INTERRUPTED = 130  # What a shell reports for Ctrl-C.

COMMANDS = {
    "export": "Turn a checkpoint into one verified ONNX file.",
    "run": "Continue a prompt.",
    "chat": "Talk with a model, turn by turn.",
    "batch": "Continue every prompt in a file.",
    "serve": "Serve a model over an OpenAI-compatible API.",
    "analyze": "Show what a model predicts after a prompt.",
    "score": "Measure a model's perplexity on a text.",
    "bench": "Measure a model's speed and memory.",
    "check": "Check a file by itself, or against its source.",
    "inspect": "Describe a checkpoint or an exported file.",
    "edit": "Change a file's defaults, chat template or tokenizer.",
    "dump": "Write out quantized weights, scales and zero points.",
}
"""Each command is the function of that name in the module of that name in `commands/`."""


class Commands(click.Group):
    """Imports a command only when it is asked for, and turns a user's mistake into a message."""

    def main(self, *args: Any, **settings: Any) -> Any:
        set_up_streams()
        # On Windows click would expand ~, $ and * in every argument, in prompts too.
        return super().main(*args, windows_expand_args=False, **settings)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return cast(click.Command, getattr(import_module(f"kvport_cli.commands.{cmd_name}"), cmd_name))

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KvportError as error:
            raise click.ClickException(harmless(str(error))) from error
        except MemoryError as error:
            raise click.ClickException("Out of memory. Use a smaller model, or fewer or shorter prompts.") from error
        except KeyboardInterrupt:
            click.echo(err=True)
            ctx.exit(INTERRUPTED)
        except BrokenPipeError:
            raise  # click leaves quietly.
        except OSError as error:
            raise click.ClickException(harmless(str(error))) from error


@click.group(
    name="kvport",
    cls=Commands,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 120,
        "token_normalize_func": lambda flag: flag.replace("_", "-"),  # sample.py spells --top_k. Values are untouched.
    },
    epilog="`kvport COMMAND --help` shows a command's options and examples.",
)
@click.version_option(package_name="kvport")
def main() -> None:
    """Turn a PyTorch language model into one verified ONNX file with a KV cache, and run it without PyTorch."""
