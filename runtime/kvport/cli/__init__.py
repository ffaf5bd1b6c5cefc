"""The `kvport` command."""

import io
import sys
from importlib import import_module
from typing import Any, NamedTuple, cast

import click

from kvport.cli.extras import require
from kvport.cli.terminal import harmless
from kvport.errors import KvportError

INTERRUPTED = 130  # What a shell reports for Ctrl-C.


class Entry(NamedTuple):
    home: str | None
    """None for a command of the exporter's, which is an entry point."""
    summary: str
    extra: str | None = None


COMMANDS = {
    "export": Entry(None, "Turn a checkpoint into one verified ONNX file.", "export"),
    "run": Entry("kvport.cli.run:run", "Continue a prompt."),
    "chat": Entry("kvport.cli.chat:chat", "Talk with a model, turn by turn."),
    "batch": Entry("kvport.cli.batch:batch", "Continue every prompt in a file."),
    "serve": Entry("kvport.cli.serve:serve", "Serve a model over an OpenAI-compatible API."),
    "analyze": Entry("kvport.cli.analyze:analyze", "Show what a model expects after a prompt."),
    "score": Entry("kvport.cli.score:score", "Measure a model's perplexity on a text."),
    "bench": Entry("kvport.cli.bench:bench", "Measure a model's speed and memory."),
    "check": Entry("kvport.cli.check:check", "Check a file by itself, or against its source."),
    "inspect": Entry("kvport.cli.inspect:inspect", "Describe a checkpoint or an exported file."),
    "edit": Entry("kvport.cli.edit:edit", "Change a file's defaults, special tokens or chat template."),
    "dump": Entry(None, "Write out quantized weights, scales and zero points.", "export"),
}


class Commands(click.Group):
    """Imports a command only when it is asked for, and turns a user's mistake into a message."""

    def main(self, *args: Any, **settings: Any) -> Any:
        """On Windows click would expand ~, $ and * in every argument, in prompts too."""
        return super().main(*args, windows_expand_args=False, **settings)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if (entry := COMMANDS.get(cmd_name)) is None:
            return None
        if entry.extra:
            require(entry.extra, f"`kvport {cmd_name}`")
        if entry.home is None:
            from kvport.cli.plugins import Host, plugin

            return cast(click.Command, plugin(cmd_name)(Host()))
        module, _, attribute = entry.home.partition(":")
        return cast(click.Command, getattr(import_module(module), attribute))

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, entry.summary) for name, entry in COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        _set_up_output()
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


def _set_up_output() -> None:
    """Files and pipes get UTF-8 in any locale. A terminal keeps its encoding, and escapes what it cannot show."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")


@click.group(name="kvport", cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="kvport")
def main() -> None:
    """Turn a PyTorch language model into one verified ONNX file with a KV cache, and run it without PyTorch."""
