"""Turns failures into HTTP statuses and bodies."""

import logging
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse

from kvport.decode.sampling import LogitsError
from kvport.settings import SettingError
from kvport.text.prompts import PromptTooLongError
from kvport_common.errors import KvportError, ModelFileError

CLIENT_GONE = 499  # Nobody receives it; it keeps hang-ups apart in the metrics.

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class Refusal(KvportError):
    """A failure with its HTTP status, and OpenAI's `code` and `param`."""

    def __init__(self, status: int, message: str, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    def openai_body(self) -> dict[str, Any]:
        """Return the error in OpenAI's shape."""
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def not_supported(name: str) -> Refusal:
    """Make the refusal of a parameter that the server does not apply."""
    message = f"This server does not support {name}. Leave it out."
    return Refusal(400, message, code="unsupported_parameter", param=name.partition(" ")[0])


def as_refusal(error: Exception) -> Refusal:
    """Choose the status and the message for any exception. An unexpected one is logged, and its text not sent."""
    match error:
        case Refusal():
            return error
        case HTTPException():
            return Refusal(error.status_code, f"{error.detail}. GET / lists the routes.")
        case ClientDisconnect():
            return Refusal(CLIENT_GONE, "The client hung up.")
        case MemoryError():
            return Refusal(503, "The server is out of memory. Try again, or with a shorter prompt.")
        case PromptTooLongError():
            return Refusal(400, f"{error.fact} Shorten it.", code="context_length_exceeded")
        case SettingError():
            return Refusal(400, str(error), param=error.name)
        case LogitsError():
            return Refusal(500, str(error))
        case KvportError() if not isinstance(error, ModelFileError):
            return Refusal(400, str(error))
    logging.getLogger("kvport.server").error("A request failed", exc_info=error)
    return Refusal(500, "The request failed inside the server. Its log has the cause.")


async def answer_error(request: Request, error: Exception) -> JSONResponse:
    """Answer with the error: in OpenAI's shape under /v1, and in the simple routes' shape elsewhere."""
    refusal = as_refusal(error)
    is_openai = request.scope["path"].startswith("/v1/")
    body = refusal.openai_body() if is_openai else {"error": str(refusal), "status": "error"}
    headers = error.headers if isinstance(error, HTTPException) else _HEADERS.get(refusal.status)
    return JSONResponse(body, refusal.status, headers)
