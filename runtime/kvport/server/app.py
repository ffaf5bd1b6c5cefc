"""The routes."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from importlib.resources import files

from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, Response, StreamingResponse
from starlette.types import ASGIApp

from kvport.errors import KvportError
from kvport.server.bodies import ChatBody, CompletionBody, DetokenizeBody, OpenAIBody, SimpleBody, TokenizeBody
from kvport.server.chat import chat_task
from kvport.server.errors import Refusal, answer_error
from kvport.server.metrics import CountRequests
from kvport.server.reading import read_body
from kvport.server.replies import ChatReply, CompletionReply, Reply
from kvport.server.service import Service
from kvport.server.tokenizing import detokenize, tokenize, tokenizer_info

_USAGE = (
    'POST / with {"prompt": "...", "max_tokens": 256, "temperature": 0.7}. '
    "OpenAI's routes: /v1/models, /v1/completions, /v1/chat/completions. "
    "Also /tokenize, /detokenize, /ui, /health and /metrics."
)
_PAGE_POLICY = "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'unsafe-inline'; img-src data:"


def create_app(service: Service, api_key: str | None = None, origins: Sequence[str] = ()) -> ASGIApp:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        service.worker.start()
        yield
        service.worker.stop()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    routes = Routes(service, api_key)
    for method, path, handler in (
        ("GET", "/", routes.usage),
        ("POST", "/", routes.simple),
        ("GET", "/health", routes.health),
        ("GET", "/metrics", routes.metrics),
        ("GET", "/ui", routes.page),
        ("GET", "/ui.js", routes.script),
        ("GET", "/v1/models", routes.models),
        ("GET", "/v1/models/{name:path}", routes.model),
        ("POST", "/v1/completions", routes.completions),
        ("POST", "/v1/chat/completions", routes.chat),
        ("POST", "/tokenize", routes.tokenize),
        ("POST", "/detokenize", routes.detokenize),
        ("GET", "/tokenizer_info", routes.tokenizer_info),
    ):
        app.add_api_route(path, handler, methods=[method])
    for kind in (KvportError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, answer_error)
    app.add_middleware(CountRequests, metrics=service.metrics)
    if not origins:
        return app
    # Around the whole app, so that a page can read its 500s too.
    return CORSMiddleware(app, origins, ["GET", "POST"], allow_headers=["*"], expose_headers=["Retry-After"])


class Routes:
    def __init__(self, service: Service, api_key: str | None) -> None:
        self._service = service
        self._api_key = api_key
        self._card = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "kvport"}
        self._card |= {"max_model_len": service.info.context_length, "chat": service.info.chat_template is not None}

    async def usage(self, request: Request) -> Response:
        accepted = request.headers.get("accept", "")
        is_browser = accepted.startswith("text/html") and "image/gif" not in accepted  # Java's default has both.
        response = await self.page() if is_browser else JSONResponse({"model": self._service.name, "usage": _USAGE})
        response.headers["Vary"] = "Accept"
        return response

    async def health(self) -> Response:
        return JSONResponse({"status": "ok", "model": self._service.name})

    async def metrics(self) -> Response:
        return Response(generate_latest(self._service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def page(self) -> Response:
        return HTMLResponse(_asset("ui.html"), headers={"Content-Security-Policy": _PAGE_POLICY})

    async def script(self) -> Response:
        return Response(_asset("ui.js"), media_type="text/javascript")

    async def models(self) -> Response:
        return JSONResponse({"object": "list", "data": [self._card]})

    async def model(self, name: str) -> Response:
        if name != self._service.name:
            raise Refusal(404, f"This server has one model, {self._service.name}.", code="model_not_found")
        return JSONResponse(self._card)

    async def simple(self, request: Request) -> Response:
        self._authorize(request)
        body = await read_body(request, SimpleBody)
        settings = self._service.settings(body.settings(), {"max_new_tokens": 256, "temperature": 0.7})
        job = await self._service.start(request, [body.prompt], settings)
        pieces = [event.text async for events in job for event in events]
        return JSONResponse({"output": body.prompt + "".join(pieces), "status": "ok"})

    async def completions(self, request: Request) -> Response:
        self._authorize(request)
        service, body = self._service, await read_body(request, CompletionBody)
        settings, n, prompts = service.settings(body.settings(), {}), body.n or 1, body.prompts()
        logprobs, echo, streamed = body.logprobs is not None, bool(body.echo), bool(body.stream)
        job = await service.start(
            request, prompts, settings, n=n, top=body.logprobs, score_prompt=echo and logprobs, streamed=streamed
        )
        return await _respond(CompletionReply(service, job, n=n, logprobs=logprobs, prompts=prompts, echo=echo), body)

    async def chat(self, request: Request) -> Response:
        self._authorize(request)
        service, body = self._service, await read_body(request, ChatBody)
        settings, n = service.settings(body.settings(), {"max_new_tokens": service.limits.max_tokens}), body.n or 1
        prompt, settings, form = await chat_task(service, body, settings)
        top = (body.top_logprobs or 0) if body.logprobs else None
        job = await service.start(request, [prompt], settings, n=n, top=top, streamed=bool(body.stream))
        return await _respond(ChatReply(service, job, n=n, logprobs=bool(body.logprobs), form=form), body)

    async def tokenize(self, request: Request) -> Response:
        self._authorize(request)
        return JSONResponse(await asyncio.to_thread(tokenize, self._service, await read_body(request, TokenizeBody)))

    async def detokenize(self, request: Request) -> Response:
        self._authorize(request)
        body = await read_body(request, DetokenizeBody)
        return JSONResponse(await asyncio.to_thread(detokenize, self._service, body))

    async def tokenizer_info(self, request: Request) -> Response:
        self._authorize(request)
        return JSONResponse(tokenizer_info(self._service))

    def _authorize(self, request: Request) -> None:
        if self._api_key is None:
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(key.strip().encode(), self._api_key.encode()):
            raise Refusal(401, "Send the API key, in the header `Authorization: Bearer KEY`.", code="invalid_api_key")


async def _respond(reply: Reply, body: OpenAIBody) -> Response:
    if not body.stream:
        return Response(await reply.whole(), media_type="application/json")
    chunks = reply.chunks(include_usage=bool(body.stream_options and body.stream_options.include_usage))
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # The second is for nginx.
    return StreamingResponse(chunks, media_type="text/event-stream", headers=headers)


def _asset(name: str) -> bytes:
    return files("kvport.server").joinpath(name).read_bytes()
