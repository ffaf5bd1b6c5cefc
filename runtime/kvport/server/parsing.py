"""Reads a request's body, and refuses the fields that the server would not apply."""

import asyncio
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from starlette.requests import Request

from kvport.server.errors import Refusal, not_supported
from kvport.server.limits import BODY_BYTES, BODY_SECONDS
from kvport.text.chat.messages import first_problem

# These do not bear on the result. There is one model, whatever a client calls it.
_IGNORED = frozenset(
    "model user metadata store service_tier safety_identifier prompt_cache_key prompt_cache_retention prediction "
    "prompt_cache_options storage_routing cache_salt cache_prompt cache_control request_id priority timeout keep_alive "
    "include_obfuscation client_metadata".split()
)
# Clients send these by habit. At these values they ask for what the server does anyway.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "background": (False,),
    "best_of": (1,),
    "continue_final_message": (False,),
    "continuous_usage_stats": (False,),
    "early_stopping": (False,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "mirostat": (0,),
    "modalities": (["text"],),
    "n": (1,),
    "num_beams": (1,),
    "stream": (False,),
    "tfs_z": (1,),
    "tool_choice": ("none", "auto"),
    "top_a": (0,),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
}


class RequestObject(BaseModel):
    """A JSON object. A field that it does not list is refused where ignoring it might change the result."""

    model_config = ConfigDict(strict=True, extra="allow")

    @model_validator(mode="after")
    def _refuse_what_is_not_applied(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name not in _IGNORED and value not in (None, "", [], {}, *_NEUTRAL.get(name, ())):
                raise not_supported(name[:200])
        return self


BodyType = TypeVar("BodyType", bound=RequestObject)


async def read_body(request: Request, kind: type[BodyType]) -> BodyType:
    """Receive and validate a body. It is JSON whatever the content type says, as `curl -d` calls it a form."""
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
    path, reason = first_problem(error)
    if not path:
        return Refusal(400, f"The body should be a JSON object. {reason}.")
    return Refusal(400, f"{path}: {reason}.", param=path)
