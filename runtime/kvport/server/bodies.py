"""Request bodies. A field that is not listed here is refused, as ignoring it might change the result."""

import asyncio
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.requests import Request

from kvport.server.errors import Refusal
from kvport.server.limits import BODY_BYTES, BODY_SECONDS, MAX_CHOICES, MAX_TOP_LOGPROBS
from kvport.settings import Settings

# A long list of wrong items is refused at the first.
Ids = Annotated[list[int], Field(fail_fast=True)]
Texts = Annotated[list[str], Field(fail_fast=True)]


class Part(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class Body(Part):
    """The settings that every route takes. Their ranges are for `Settings` to check."""

    max_tokens: int | None = Field(default=None, ge=0)
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = Field(default=None, ge=-(1 << 63), lt=1 << 64)
    stop: str | Texts | None = None
    ignore_eos: bool | None = None
    speculate: bool | None = None
    json_schema: dict[str, Any] | None = None

    def settings(self) -> dict[str, Any]:
        given = {name: value for name, value in self if name in Settings.model_fields}
        seed = None if self.seed is None else self.seed % (1 << 64)  # OpenAI's seeds are signed.
        return given | {"max_new_tokens": self.max_tokens, "seed": seed}


class SimpleBody(Body):
    prompt: str


class NamedSchema(Part):
    schema_: dict[str, Any] = Field(default={}, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def required_schema(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None:
            raise Refusal(400, "A response_format of type json_schema needs json_schema.", param="response_format")
        return self.json_schema.schema_


class StreamOptions(Part):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class OpenAIBody(Body):
    n: int | None = Field(default=None, ge=1, le=MAX_CHOICES)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    logit_bias: dict[str, Any] | None = None

    # These do not bear on the result. There is one model, whatever a client calls it.
    model: str | None = None
    user: str | None = None
    metadata: dict[str, Any] | None = None
    store: bool | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    def settings(self) -> dict[str, Any]:
        for name, asked in self._unsupported().items():
            if asked:
                raise _not_supported(name)
        schema = self.response_format.required_schema() if self.response_format else None
        if schema is None:
            return super().settings()
        if self.json_schema is not None:
            raise Refusal(400, "Give response_format or json_schema, not both.", param="json_schema")
        return super().settings() | {"json_schema": schema}

    def _unsupported(self) -> dict[str, object]:
        """Fields that clients send by habit, and whether this request asks for more than their neutral value."""
        return {"logit_bias": self.logit_bias}


class CompletionBody(OpenAIBody):
    prompt: str | Ids | Texts | Annotated[list[Ids], Field(fail_fast=True)]
    logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool | None = None
    best_of: int | None = None
    suffix: str | None = None

    def prompts(self) -> list[Any]:
        is_several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if is_several else [self.prompt]

    def _unsupported(self) -> dict[str, object]:
        return super()._unsupported() | {
            "best_of": self.best_of not in (None, self.n or 1),
            "suffix": self.suffix,
            "echo together with logprobs": self.echo and self.logprobs is not None,
        }


class TextPart(Part):
    type: Literal["text"]
    text: str


class Message(Part):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)]
    name: str | None = None

    # Clients send an earlier answer back as they got it, with these empty.
    refusal: None = None
    audio: None = None
    function_call: None = None
    annotations: list[Any] | None = Field(default=None, max_length=0)
    tool_calls: list[Any] | None = Field(default=None, max_length=0)

    def for_template(self) -> dict[str, str]:
        text = self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)
        message = {"role": "system" if self.role == "developer" else self.role, "content": text}
        return message | ({"name": self.name} if self.name else {})


class ChatBody(OpenAIBody):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = Field(default=None, ge=0)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    modalities: list[Any] | None = None

    def settings(self) -> dict[str, Any]:
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return super().settings() | {"max_new_tokens": limit}

    def _unsupported(self) -> dict[str, object]:
        return super()._unsupported() | {
            "tools": self.tools,
            "tool_choice": self.tool_choice not in (None, "none", "auto"),
            "modalities": self.modalities not in (None, ["text"]),
            "top_logprobs without logprobs": self.top_logprobs and not self.logprobs,
        }


Kind = TypeVar("Kind", bound=Body)


async def read_body(request: Request, kind: type[Kind]) -> Kind:
    """Parse JSON whatever the content type says, as `curl -d` calls it a form."""
    try:
        async with asyncio.timeout(BODY_SECONDS):
            data = await _receive(request)
    except TimeoutError:
        raise Refusal(408, f"The body did not arrive within {BODY_SECONDS} seconds.") from None
    try:
        return kind.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        raise _describe(error) from None


async def _receive(request: Request) -> bytes:
    too_large = Refusal(413, f"The body is larger than the limit of {BODY_BYTES:,} bytes.")
    if int(request.headers.get("content-length", 0)) > BODY_BYTES:
        raise too_large
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > BODY_BYTES:
            raise too_large
    return bytes(data)


def _describe(error: ValidationError) -> Refusal:
    first = error.errors(include_url=False, include_input=False)[0]
    if not first["loc"]:
        return Refusal(400, f"The body should be a JSON object. {first['msg']}.")
    # Pydantic's path also names the types that it tried.
    path = ".".join(str(part) for part in first["loc"] if part != "str" and "[" not in str(part))[:200]
    if first["type"] == "extra_forbidden":
        return _not_supported(path)
    return Refusal(400, f"{path}: {first['msg']}.", param=path)


def _not_supported(name: str) -> Refusal:
    message = f"This server does not support {name}. Leave it out."
    return Refusal(400, message, code="unsupported_parameter", param=name.partition(" ")[0])
