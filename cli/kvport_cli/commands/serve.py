"""Implements `kvport serve`, which starts the HTTP server."""

import ipaddress
import re
from functools import partial
from pathlib import Path
from typing import Any

import click

from kvport.server.limits import Limits
from kvport_cli.extras import require
from kvport_cli.flags.placement import generating_model_options
from kvport_cli.flags.sampling import note_unused_draft, sampling_options
from kvport_cli.flags.shared import command, option
from kvport_cli.output.terminal import note
from kvport_common.errors import KvportError

_access = partial(option, section="Access")
_limit = partial(option, metavar="N", show_default=True, section="Limits")


def _read_origins(ctx: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> list[str]:
    """Spell the origins as browsers send them: in lower case, with no last slash and no default port."""
    origins = [re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", text.lower().rstrip("/")) for text in given]
    for origin in origins:
        if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^\s/?#@*,]+", origin):
            raise click.BadParameter(f"{origin!r} is not an origin such as http://localhost:5173, with no path.")
    return origins


def _read_hosts(ctx: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> tuple[str, ...]:
    for text in given:
        if not re.fullmatch(r"\*|[\w.-]+(:\d+)?", text):
            raise click.BadParameter(f"{text!r} is not one whole name such as models.example.com, with no scheme.")
    return given


def _read_networks(ctx: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> list[str]:
    try:
        return [str(ipaddress.ip_network(text, strict=False)) for text in given]
    except ValueError as error:
        raise click.BadParameter(f"{error}.") from None


@command("kvport serve model.onnx", "kvport serve owner/name --host 0.0.0.0 --port 8080 --api-key SECRET")
@click.argument("model", metavar="MODEL")
@option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@option(
    "--port", metavar="N", show_default=True, type=click.IntRange(0, 65535), default=8000, help="0 takes any free port."
)
@_access(
    "--api-key",
    "api_keys",
    multiple=True,
    envvar="KVPORT_API_KEY",
    show_envvar=True,
    metavar="KEY",
    help="Serve only clients that send this key. Repeatable.",
)
@_access("--no-api-key", is_flag=True, help="Allow a --host that other machines can reach, with no key.")
@_access(
    "--allow-host",
    "hosts",
    multiple=True,
    metavar="NAME",
    callback=_read_hosts,
    help="With no key, also accept this name in the Host header; * is any. Repeatable.",
)
@_access(
    "--trusted-proxy",
    "proxies",
    multiple=True,
    metavar="ADDRESS",
    callback=_read_networks,
    help="Take a client's address from the X-Forwarded-For of this address or network. Repeatable.",
)
@_access(
    "--allow-origin",
    "origins",
    multiple=True,
    metavar="ORIGIN",
    callback=_read_origins,
    help="Let web pages of this origin call the server (CORS); * is any. Repeatable.",
)
@option("--reasoning", is_flag=True, help="Put a chat answer's thinking into reasoning_content.")
@option("--name", help="The model's name in answers.  [default: the file's name, or the hub name]")
@_limit("--batch-size", type=click.IntRange(1), default=Limits.batch_size, help="Sequences that are decoded together.")
@_limit("--max-queue", type=click.IntRange(0), default=Limits.queue, help="Sequences that may wait; more get 503.")
@_limit("--max-tokens-limit", type=click.IntRange(1), default=Limits.max_tokens, help="The most tokens in an answer.")
@_limit(
    "--prefix-cache-mib", type=click.IntRange(0), default=Limits.prefix_bytes >> 20, help="Memory for the prefix cache."
)
@sampling_options
@generating_model_options
def serve(
    model: str,
    host: str,
    port: int,
    api_keys: tuple[str, ...],
    no_api_key: bool,
    hosts: tuple[str, ...],
    proxies: list[str],
    origins: list[str],
    reasoning: bool,
    name: str | None,
    batch_size: int,
    max_queue: int,
    max_tokens_limit: int,
    prefix_cache_mib: int,
    placement: dict[str, Any],
    settings: dict[str, Any],
) -> None:
    """Serve MODEL over HTTP: OpenAI's routes under /v1, POST /, and a chat page at /ui.

    The sampling flags are defaults for what a request leaves out.
    """
    require("serve", "`kvport serve`")
    from kvport.cache.self_test import require_self_test
    from kvport.decode.factory import EngineFactory
    from kvport.hub import local_path
    from kvport.server import listener
    from kvport.server.access import Access
    from kvport.server.app import create_app
    from kvport.server.request_log import logging_to_stderr
    from kvport.server.service import Service
    from kvport.text.tools.plan import format_notices

    if not all(re.fullmatch("[!-~]+", key) for key in api_keys):
        raise KvportError("The API key travels in a header, so it must be ASCII, with no spaces, and not empty.")
    if api_keys and no_api_key:
        raise click.UsageError("--no-api-key contradicts the key that --api-key or KVPORT_API_KEY gives.")
    address = listener.resolve(host)
    if not (api_keys or no_api_key):
        listener.require_loopback(address)
    note_unused_draft(settings, placement)
    path = local_path(model)
    engines = EngineFactory.load(path, **placement)
    require_self_test(engines.session)  # At every start, and not only at the first on this machine.
    limits = Limits(max_tokens_limit, batch_size, max_queue, prefix_cache_mib << 20)
    own_name = path.absolute().name.removesuffix(".onnx") if path == Path(model) else model
    name = (name or own_name).encode(errors="replace").decode()
    service = Service(name, engines, limits, settings, reasoning)
    for notice in (*engines.notices, *format_notices(engines.info, reasoning)):
        note(notice)
    access = Access(api_keys, origins, [own.lower().partition(":")[0] for own in (host, *hosts)], proxies)
    server = listener.create_server(create_app(service, access))
    listener.stop_on_signals(server)
    with listener.listen(address, port) as socket, logging_to_stderr():
        url = listener.url_of(socket)
        note(f"Serving {name} on {url} ({engines.device}). Try it at {url}/ui")
        server.run([socket])
