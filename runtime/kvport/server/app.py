"""Builds the server's app, and handles its routes."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import ASGIApp

from kvport.server.access import Access, Gate
from kvport.server.bodies import ChatBody, CompletionBody, DetokenizeBody, SimpleBody, TokenizeBody
from kvport.server.errors import Refusal, answer_error
from kvport.server.page import MarkdownBody, page, page_file, render_markdown
from kvport.server.parsing import BodyType, read_body
from kvport.server.replies import ChatReply, CompletionReply, Reply
from kvport.server.request_log import LogRequests
from kvport.server.responses.body import ResponsesBody
from kvport.server.responses.reply import ResponseReply
from kvport.server.service import Service
from kvport.server.tokenizing import detokenize, tokenize, tokenizer_info
from kvport.text.chat.messages import ChatPrompt
from kvport.text.constraints.limits import grammar_owner
from kvport.text.generation import cut_notice
from kvport_common.errors import KvportError

_USAGE = (
    'POST / with {"prompt": "...", "max_tokens": 256, "temperature": 0.7}. '
    "OpenAI's routes: /v1/models, /v1/completions, /v1/chat/completions, /v1/responses. "
    "Also /tokenize, /detokenize, /ui, /health and /metrics."
)


def create_app(service: Service, access: Access = Access()) -> ASGIApp:  # noqa: B008
    """Build the ASGI app. It starts and stops the service's worker."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        service.worker.start()
        yield
        service.worker.stop()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    routes = Routes(service, access)
    for method, path, handler in (
        ("GET", "/", routes.usage),
        ("POST", "/", routes.simple),
        ("GET", "/health", routes.health),
        ("GET", "/metrics", routes.metrics),
        ("GET", "/ui", page),
        ("GET", "/ui/{name}", page_file),
        ("POST", "/ui/markdown", routes.markdown),
        ("GET", "/v1/models", routes.models),
        ("GET", "/v1/models/{name:path}", routes.model),
        ("POST", "/v1/completions", routes.completions),
        ("POST", "/v1/chat/completions", routes.chat),
        ("POST", "/v1/responses", routes.responses),
        ("POST", "/tokenize", routes.tokenize),
        ("POST", "/detokenize", routes.detokenize),
        ("GET", "/tokenizer_info", routes.tokenizer_info),
    ):
        app.add_api_route(path, handler, methods=[method])
    for kind in (KvportError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, answer_error)
    # These go around the whole app, so that its 500s too are logged, and can be read by a page.
    guarded: ASGIApp = Gate(app, access)
    if access.origins:
        methods = ["GET", "POST"]
        guarded = CORSMiddleware(guarded, access.origins, methods, allow_headers=["*"], expose_headers=["Retry-After"])
    return LogRequests(guarded, service.metrics)


class Routes:
    """The handlers of the routes that `create_app` lists."""

    def __init__(self, service: Service, access: Access) -> None:
        self._service = service
        self._access = access
        self._card = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "kvport"}
        self._card |= {"max_model_len": service.info.context_length, "chat": service.info.chat_template is not None}
        self._card |= {"fingerprint": service.info.weights_hash}

    async def usage(self, request: Request) -> Response:
        """Answer a browser with the chat page, and any other client with the list of routes."""
        accepted = request.headers.get("accept", "")
        is_browser = accepted.startswith("text/html") and "image/gif" not in accepted  # Java's default has both.
        response = await page() if is_browser else JSONResponse({"model": self._service.name, "usage": _USAGE})
        response.headers["Vary"] = "Accept"
        return response

    async def health(self) -> Response:
        """Say that the server is up."""
        return JSONResponse({"status": "ok", "model": self._service.name})

    async def metrics(self) -> Response:
        """Report the metrics in Prometheus's format."""
        return Response(generate_latest(self._service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def markdown(self, request: Request) -> Response:
        """Render an answer's Markdown for the chat page."""
        body = await self._read(request, MarkdownBody)
        return JSONResponse({"html": await asyncio.to_thread(render_markdown, body.text)})

    async def models(self) -> Response:
        """List the one model."""
        return JSONResponse({"object": "list", "data": [self._card]})

    async def model(self, name: str) -> Response:
        """Describe the model, if it has this name."""
        if name != self._service.name:
            raise Refusal(404, f"This server has one model, {self._service.name}.", code="model_not_found")
        return JSONResponse(self._card)

    async def simple(self, request: Request) -> Response:
        """Answer `POST /` with the prompt and its continuation."""
        body = await self._read(request, SimpleBody)
        job = await self._service.start(request, body, [body.prompt], max_new_tokens=256, temperature=0.7)
        (result,) = [event.result async for events in job for event in events if event.result]
        return JSONResponse({"output": body.prompt + result.text, "status": "ok"} | cut_notice(result))

    async def completions(self, request: Request) -> Response:
        """Answer a request to OpenAI's completions API."""
        service, body = self._service, await self._read(request, CompletionBody)
        job = await service.start(request, body, body.prompts())
        return await _respond(CompletionReply(service, job, body), body.streamed)

    async def chat(self, request: Request) -> Response:
        """Answer a request to OpenAI's chat completions API."""
        service, body = self._service, await self._read(request, ChatBody)
        prompt = ChatPrompt(body.messages, body.offer(), split_thinking=body.splits_thinking(service.reasoning))
        job = await service.start(request, body, [prompt], max_new_tokens=service.limits.max_tokens)
        return await _respond(ChatReply(service, job, body), body.streamed)

    async def responses(self, request: Request) -> Response:
        """Answer a request to OpenAI's Responses API."""
        service, body = self._service, await self._read(request, ResponsesBody)
        prompt = ChatPrompt(body.messages(), body.offer(), split_thinking=True)
        job = await service.start(request, body, [prompt], max_new_tokens=service.limits.max_tokens)
        return await _respond(ResponseReply(service, job, body), body.streamed)

    async def tokenize(self, request: Request) -> Response:
        """Turn a prompt into token ids."""
        body = await self._read(request, TokenizeBody)
        grammar_owner.set(object())  # This route takes no labels that tell clients apart, so it reuses no one's checks.
        return JSONResponse(await asyncio.to_thread(tokenize, self._service, body))

    async def detokenize(self, request: Request) -> Response:
        """Turn token ids into text."""
        body = await self._read(request, DetokenizeBody)
        return JSONResponse(await asyncio.to_thread(detokenize, self._service, body))

    async def tokenizer_info(self, request: Request) -> Response:
        """Describe the tokenizer."""
        self._access.require_key(request)
        return JSONResponse(tokenizer_info(self._service))

    async def _read(self, request: Request, kind: type[BodyType]) -> BodyType:
        """Check the request's key, and only then read its body."""
        self._access.require_key(request)
        return await read_body(request, kind)


async def _respond(reply: Reply | ResponseReply, streamed: bool) -> Response:
    if not streamed:
        return Response(await reply.whole(), media_type="application/json")
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # The second is for nginx.
    return StreamingResponse(reply.chunks(), media_type="text/event-stream", headers=headers)
