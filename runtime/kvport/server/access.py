"""Decides who may use the server, and tells its clients apart."""

import hashlib
import ipaddress
import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from kvport.server.errors import Refusal, answer_error
from kvport.server.limits import HEADER_BYTES

# No one can register a name under these, so no web page can point one at this machine.
_PRIVATE_DOMAINS = (".localhost", ".local", ".internal", ".home.arpa", ".localdomain", ".svc")
_FORWARDING_HEADERS = ("x-forwarded-for", "x-real-ip", "forwarded")
_PEER = "kvport.peer"


@dataclass(frozen=True)
class Access:
    """What the operator allows."""

    api_keys: Sequence[str] = ()
    origins: Sequence[str] = ()
    """Of the web pages that may call the server, beside its own."""
    hosts: Sequence[str] = ()
    """The public names under which a server without a key answers."""
    proxies: Sequence[str] = ()
    """The addresses or networks whose X-Forwarded-For is believed."""

    def require_key(self, request: Request) -> None:
        """Refuse a request that has none of the API keys, if there are any."""
        if not self.api_keys:
            return
        given = _bearer_token(request.headers).encode()
        if not any(secrets.compare_digest(given, key.encode()) for key in self.api_keys):
            raise Refusal(401, "Send the API key, in the header `Authorization: Bearer KEY`.", code="invalid_api_key")

    def require_no_foreign_page(self, headers: Headers) -> None:
        """Refuse a request that a web page of another site makes, directly or by DNS rebinding."""
        name = _host_name(headers.get("host", ""))
        if not (self.api_keys or _is_private(name) or name in self.hosts or "*" in self.hosts):
            message = f"This server does not answer as {name[:100]!r}. Start it with --api-key, or with --allow-host."
            raise Refusal(403, message, code="host_not_allowed")
        origin = headers.get("origin")
        if not (origin is None or origin in self.origins or "*" in self.origins or _is_own_origin(origin, headers)):
            message = f"Pages from {origin[:100]!r} may not call this server. Start it with --allow-origin."
            raise Refusal(403, message, code="origin_not_allowed")


class Gate:
    """ASGI middleware that refuses foreign web pages on every route, and finds the address behind a trusted proxy."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = cast(ASGIApp, ProxyHeadersMiddleware(cast(Any, app), list(access.proxies)))
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            scope[_PEER] = scope["client"][0] if scope.get("client") else None
            try:
                _require_small_headers(scope)
                self._access.require_no_foreign_page(Headers(scope=scope))
            except Refusal as refusal:
                app = await answer_error(Request(scope), refusal)
        await app(scope, receive, send)


def cache_owner(request: Request, labels: Sequence[object]) -> bytes:
    """Identify a client by its key, its address and the labels in its body. Only the same client reuses its cache.

    Behind a trusted proxy, the address is the forwarded one. What any other peer says that it forwards is added to its
    own address: that keeps a proxy's clients apart with no setting, and lets no one pass for another peer.
    """
    address = request.client.host if request.client else None
    is_direct = address == request.scope.get(_PEER, address)
    forwarded = sorted(item for item in request.headers.items() if is_direct and item[0] in _FORWARDING_HEADERS)
    return hashlib.sha256(json.dumps([_bearer_token(request.headers), address, forwarded, *labels]).encode()).digest()


def _require_small_headers(scope: Scope) -> None:
    """Refuse headers that are over the limit. The parser refuses them only while it is still waiting for their end."""
    if sum(len(name) + len(value) for name, value in scope["headers"]) > HEADER_BYTES:
        raise Refusal(400, f"The headers are larger than the limit of {HEADER_BYTES:,} bytes.")


def _bearer_token(headers: Headers) -> str:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def _host_name(authority: str) -> str:
    """Strip the port, and the brackets of an IPv6 address."""
    return (authority[1:].partition("]")[0] if authority.startswith("[") else authority.partition(":")[0]).lower()


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_private(name: str) -> bool:
    """Whether public DNS cannot have given this host: an address, a single word, or a name in a reserved domain."""
    return "." not in name or _address(name) is not None or f".{name.removesuffix('.')}".endswith(_PRIVATE_DOMAINS)


def _is_loopback(name: str) -> bool:
    return name == "localhost" or bool((address := _address(name)) and address.is_loopback)


def _is_own_origin(origin: str, headers: Headers) -> bool:
    """Whether the page came from this server. A proxy may have replaced `Host`, so the browser's word comes first."""
    if (site := headers.get("sec-fetch-site")) is not None:
        return site == "same-origin"
    host, authority = headers.get("host", "").lower(), origin.partition("://")[2].lower()
    is_upstream_name = host.replace("-", "_").isidentifier() and host != "localhost"  # As nginx sends by default.
    return (bool(authority) and authority == host) or (is_upstream_name and _is_loopback(_host_name(authority)))
