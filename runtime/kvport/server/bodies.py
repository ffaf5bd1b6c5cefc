"""The bodies of requests."""

import re
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, create_model, field_validator

from kvport.server.errors import Refusal, not_supported
from kvport.server.fields import Fields
from kvport.server.limits import MAX_SAMPLES, MAX_TOOLS, MAX_TOP_LOGPROBS
from kvport.settings import USES, Settings

# A long list of wrong items is refused at the first.
Ids = Annotated[list[int], Field(fail_fast=True)]
Texts = Annotated[list[str], Field(fail_fast=True)]
Json = dict[str, Any]

_TOOL_NAME = re.compile(r"[\w.\-]{1,128}")


def _optional(annotation: Any) -> Any:
    """Declare a setting as a field that a request may leave out. Its range is for `Settings` to check."""
    is_list = any(get_origin(kind) is tuple for kind in (annotation, *get_args(annotation)))
    return annotation | None, Field(default=None, fail_fast=is_list or None)


_REQUEST_SETTINGS = {name: _optional(Settings.model_fields[name].annotation) for name in USES if USES[name].in_request}
if TYPE_CHECKING:
    SettingFields = Fields
else:
    SettingFields = create_model("SettingFields", __base__=Fields, **_REQUEST_SETTINGS)


class Body(SettingFields):
    """The settings that every generating route takes. Those listed here differ in OpenAI's or vLLM's API."""

    max_tokens: int | None = Field(default=None, ge=0)
    min_tokens: int | None = None
    seed: int | None = Field(default=None, ge=-(1 << 63), lt=1 << 64)
    stop: str | Texts | None = None

    def settings(self) -> dict[str, Any]:
        given = {name: getattr(self, name) for name in _REQUEST_SETTINGS}
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return given | {
            "max_new_tokens": self.max_tokens,
            "min_new_tokens": given["min_new_tokens"] if self.min_tokens is None else self.min_tokens,
            "seed": None if self.seed is None else self.seed % (1 << 64),  # OpenAI's seeds are signed.
            "top_k": 0 if given["top_k"] == -1 else given["top_k"],  # vLLM's spelling of no limit.
            "stop": stops and [stop for stop in stops if stop],
        }


class SimpleBody(Body):
    prompt: str


class NamedSchema(Fields):
    schema_: Json | None = Field(default=None, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def required_schema(self) -> Json | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None:
            raise Refusal(400, "A response_format of type json_schema needs json_schema.", param="response_format")
        return self.json_schema.schema_ or {}


class StreamOptions(Fields):
    include_usage: bool | None = None


class OpenAIBody(Body):
    n: int | None = Field(default=None, ge=1, le=MAX_SAMPLES)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None

    def settings(self) -> dict[str, Any]:
        schema = self.response_format.required_schema() if self.response_format else None
        if schema is None:
            return super().settings()
        if super().settings()["json_schema"] is not None:
            raise Refusal(400, "Give response_format or json_schema, not both.", param="json_schema")
        return super().settings() | {"json_schema": schema}


class CompletionBody(OpenAIBody):
    prompt: str | Ids | Texts | Annotated[list[Ids], Field(fail_fast=True)]
    logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool | None = None
    best_of: int | None = None

    @field_validator("logprobs", mode="before")
    @classmethod
    def _allow_the_chat_spelling(cls, value: Any) -> Any:
        return (0 if value else None) if isinstance(value, bool) else value

    def prompts(self) -> list[Any]:
        is_several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if is_several else [self.prompt]

    def settings(self) -> dict[str, Any]:
        if self.best_of not in (None, self.n or 1):
            raise not_supported("best_of")
        return super().settings()


class Echoed(BaseModel):
    """Clients send an earlier answer back with whatever their library added to it."""

    model_config = ConfigDict(strict=True, extra="ignore")


class TextPart(Echoed):
    type: Literal["text"]
    text: str


class CalledFunction(Echoed):
    name: str
    arguments: str | Json | None = None


class EarlierCall(Echoed):
    id: str | None = None
    function: CalledFunction


class ChatMessage(Echoed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[EarlierCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None

    def for_template(self) -> Json:
        text = self.content if isinstance(self.content, str) else "".join(part.text for part in self.content or ())
        if self.role == "tool" and not self.tool_call_id:
            raise Refusal(400, "A tool message needs the tool_call_id of its call.", param="messages")
        optional = {
            "name": self.name,
            "reasoning_content": self.reasoning_content,
            "tool_calls": [{"id": call.id or "", "function": dict(call.function)} for call in self.tool_calls or ()],
            "tool_call_id": self.tool_call_id,
        }
        message = {"role": "system" if self.role == "developer" else self.role, "content": text}
        return message | {key: value for key, value in optional.items() if value}


class NamedTool(Fields):
    type: Literal["function"] | None = None
    function: CalledFunction


class Conversed(Fields):
    """The fields that make a chat's prompt. Tools stay as they were written, since templates print them."""

    tools: Annotated[list[Json], Field(max_length=MAX_TOOLS, fail_fast=True)] | None = None

    @field_validator("tools")
    @classmethod
    def _check_tools(cls, tools: list[Json] | None) -> list[Json] | None:
        checked: dict[str, Json] = {}
        for tool in tools or ():
            function = tool.get("function")
            if tool.get("type") not in (None, "function") or not isinstance(function, dict):
                raise ValueError('each must be {"type": "function", "function": {"name": ..., "parameters": ...}}')
            name, schema = function.get("name"), function.get("parameters") or {}
            if not isinstance(name, str) or not _TOOL_NAME.fullmatch(name) or name in checked:
                raise ValueError("each needs a name of its own, of up to 128 letters, digits, _, . and -")
            if not isinstance(schema, dict) or schema.get("type", "object") != "object":
                raise ValueError(f"the parameters of {name} must be the JSON schema of an object")
            given = {key: value for key, value in function.items() if value is not None}
            checked[name] = {"type": "function", "function": given}
        return list(checked.values())


class ChatBody(OpenAIBody, Conversed):
    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = Field(default=None, ge=0)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)
    tool_choice: Literal["auto", "none", "required"] | NamedTool | None = None
    parallel_tool_calls: bool | None = None

    def settings(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise not_supported("top_logprobs without logprobs")
        if self.requires_call and not self.callable_tools():
            raise Refusal(400, "tool_choice asks for a tool that `tools` does not have.", param="tool_choice")
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return super().settings() | {"max_new_tokens": limit}

    @property
    def involves_tools(self) -> bool:
        return bool(self.offered_tools()) or any(one.role == "tool" or one.tool_calls for one in self.messages)

    @property
    def requires_call(self) -> bool:
        return self.tool_choice not in (None, "auto", "none")

    @property
    def allows_several_calls(self) -> bool:
        return self.parallel_tool_calls is not False and not isinstance(self.tool_choice, NamedTool)

    def offered_tools(self) -> list[Json]:
        return [] if self.tool_choice == "none" else self.tools or []

    def callable_tools(self) -> dict[str, Json]:
        """The schema of each one's arguments."""
        only = self.tool_choice.function.name if isinstance(self.tool_choice, NamedTool) else None
        functions = [tool["function"] for tool in self.offered_tools()]
        return {own["name"]: own.get("parameters") or {} for own in functions if only in (None, own["name"])}


class TokenizeBody(Conversed):
    prompt: str | None = None
    messages: Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True)] | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    return_token_strs: bool | None = None
    chat_template_kwargs: Json | None = None


class DetokenizeBody(Fields):
    tokens: Ids
