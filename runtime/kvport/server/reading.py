"""From the bytes of a request to its checked body."""

import asyncio
from typing import TypeVar

from pydantic import ValidationError
from starlette.requests import Request

from kvport.server.errors import Refusal
from kvport.server.fields import Fields
from kvport.server.limits import BODY_BYTES, BODY_SECONDS
from kvport.text.messages import first_problem

Kind = TypeVar("Kind", bound=Fields)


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
    path, reason = first_problem(error)
    if not path:
        return Refusal(400, f"The body should be a JSON object. {reason}.")
    return Refusal(400, f"{path}: {reason}.", param=path)
