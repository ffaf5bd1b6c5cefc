"""Defines the body of a request to /v1/responses, and turns it into a chat."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from kvport.server.bodies import Body, NamedSchema, StreamOptions
from kvport.server.chat_options import ChatOptions, Effort, Verbosity, switches_for
from kvport.server.errors import Refusal
from kvport.server.limits import MAX_TOP_LOGPROBS
from kvport.server.parsing import RequestObject
from kvport.text.chat.messages import Json, Message, first_problem

_STATEFUL_FIELDS = ("previous_response_id", "conversation", "prompt")
_KEEPS_NO_STATE = "This server stores nothing, so it cannot look up {}. Send the whole conversation in `input`."


class TextFormat(NamedSchema):
    """The `text.format` of a request, which is this API's `response_format`."""

    type: Literal["text", "json_object", "json_schema"]

    def required_schema(self) -> Json | None:
        """Return the JSON schema that the answer must fit, if any."""
        return {"text": None, "json_object": {"type": "object"}, "json_schema": self.schema_ or {}}[self.type]


class TextOptions(RequestObject):
    """The `text` of a request."""

    format: TextFormat | None = None
    verbosity: Verbosity | None = None


class ReasoningOptions(RequestObject):
    """The `reasoning` field. Thinking always comes whole, so the options for its summary change nothing."""

    effort: Effort | None = None
    summary: str | None = None
    generate_summary: str | None = None
    context: str | None = None
    mode: Literal["standard"] | None = None


class ResponsesBody(Body, ChatOptions):
    """A request to /v1/responses."""

    input: str | Annotated[list[Json], Field(fail_fast=True)] | None = None
    instructions: str | None = None
    max_output_tokens: int | None = Field(default=None, ge=0)
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: Annotated[list[str], Field(fail_fast=True)] | None = None
    top_logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    metadata: dict[str, str] | None = None
    truncation: Literal["auto", "disabled"] | None = None
    """The operator's `--overflow` decides this."""
    max_tool_calls: int | None = None
    """It counts the calls of OpenAI's own tools, of which there are none."""
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None

    @model_validator(mode="after")
    def _refuse_stored_state(self) -> Self:
        for name in _STATEFUL_FIELDS:
            if getattr(self, name):
                raise Refusal(400, _KEEPS_NO_STATE.format(name), code="unsupported_parameter", param=name)
        return self

    @property
    def streamed(self) -> bool:
        return bool(self.stream)

    @property
    def top(self) -> int | None:
        is_asked = self.top_logprobs or "message.output_text.logprobs" in (self.include or ())
        return (self.top_logprobs or 0) if is_asked else None

    def settings(self) -> dict[str, Any]:
        given, text = super().settings(), self.text or TextOptions()
        if text.format and (schema := text.format.required_schema()) is not None:
            if given["json_schema"] is not None:
                raise Refusal(400, "Give text.format or json_schema, not both.", param="json_schema")
            given["json_schema"] = schema
        if self.max_output_tokens is not None:
            given["max_new_tokens"] = self.max_output_tokens
        switches = switches_for(self.reasoning.effort if self.reasoning else None, text.verbosity)
        switches |= given["chat_template_kwargs"] or {}
        return given | {"chat_template_kwargs": self.template_switches(switches)}

    def messages(self) -> list[Message]:
        """Translate the input to a chat. The items of one earlier response become one message of the assistant."""
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input or []
        messages = [Message(role="system", content=self.instructions)] if self.instructions else []
        for number, item in enumerate(items):
            message = _read_item(item, f"input.{number}")
            if message and not (messages and _absorb(messages[-1], message)):
                messages.append(message)
        if not messages:
            raise Refusal(400, "Give the input: a text, or a list of messages.", param="input")
        return messages


def _read_item(item: Json, path: str) -> Message | None:
    """Read one item as a message. Thinking that has no text, such as another server's encrypted one, gives None."""
    fields: Json
    match item.get("type") or ("message" if "role" in item or "id" not in item else "item_reference"):
        case "message":
            fields = item
        case "function_call":
            fields = {"role": "assistant", "tool_calls": [{"id": item.get("call_id"), "function": item}]}
        case "custom_tool_call":
            fields = {"role": "assistant", "tool_calls": [{"id": item.get("call_id"), "custom": item}]}
        case "function_call_output" | "custom_tool_call_output" if "output" in item:
            fields = {"role": "tool", "tool_call_id": item.get("call_id"), "content": item["output"]}
        case "function_call_output" | "custom_tool_call_output":
            raise Refusal(400, f'{path}: A result needs its "output".', param=path)
        case "reasoning":
            if not (thinking := _thinking(item.get("content")) or _thinking(item.get("summary"))):
                return None
            fields = {"role": "assistant", "reasoning_content": thinking}
        case "item_reference":
            raise Refusal(400, _KEEPS_NO_STATE.format("an item by its id"), param=path)
        case other:
            raise Refusal(400, f"{path}: This server takes no items of type {str(other)[:50]!r}.", param=path)
    try:
        return Message.model_validate(fields)
    except ValidationError as error:
        where, reason = first_problem(error)
        raise Refusal(400, f"{path}{'.' if where else ''}{where}: {reason}.", param=path) from None


def _thinking(parts: Any) -> str:
    texts = (part.get("text") for part in parts if isinstance(part, dict)) if isinstance(parts, list) else ()
    return "\n\n".join(text for text in texts if isinstance(text, str))


def _absorb(earlier: Message, later: Message) -> bool:
    """Add an item to the message before it if it goes on with the same answer: thinking, text, calls."""
    if not earlier.role == later.role == "assistant" or later.thinking or (earlier.content and later.content):
        return False
    earlier.content = earlier.content or later.content
    if later.tool_calls:
        earlier.tool_calls = earlier.tool_calls or []
        earlier.tool_calls.extend(later.tool_calls)
    return True
