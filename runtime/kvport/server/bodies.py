"""Defines the bodies of the requests, as pydantic models."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_origin

from pydantic import Field, create_model, field_validator

from kvport.server.chat_options import ChatOptions
from kvport.server.errors import Refusal, not_supported
from kvport.server.limits import MAX_SAMPLES, MAX_TOP_LOGPROBS
from kvport.server.parsing import RequestObject
from kvport.settings import USES, Settings
from kvport.text.chat.messages import Message

# A long list of wrong items is refused at the first.
Ids = Annotated[list[int], Field(fail_fast=True)]
Texts = Annotated[list[str], Field(fail_fast=True)]
Json = dict[str, Any]


def _optional(annotation: Any) -> Any:
    """Declare a setting as a field that a request may leave out. Its range is for `Settings` to check."""
    is_list = any(get_origin(kind) is tuple for kind in (annotation, *get_args(annotation)))
    return annotation | None, Field(default=None, fail_fast=is_list or None)


_REQUEST_SETTINGS = {name: _optional(Settings.model_fields[name].annotation) for name in USES if USES[name].in_request}
if TYPE_CHECKING:
    SettingFields = RequestObject
else:
    SettingFields = create_model("SettingFields", __base__=RequestObject, **_REQUEST_SETTINGS)


class Body(SettingFields):
    """The settings that every generating route takes. Those listed here differ in OpenAI's or vLLM's API."""

    max_tokens: int | None = Field(default=None, ge=0)
    min_tokens: int | None = None
    seed: int | None = Field(default=None, ge=-(1 << 63), lt=1 << 64)
    stop: str | Texts | None = None
    cache_salt: str | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    user: str | int | None = None

    @property
    def samples(self) -> int:
        """How many choices each prompt gets."""
        return 1

    @property
    def streamed(self) -> bool:
        """Whether the answer comes as server-sent events."""
        return False

    @property
    def top(self) -> int | None:
        """How many candidates come with each token's log-probability. None asks for no log-probabilities."""
        return None

    @property
    def scores_prompt(self) -> bool:
        """Whether the prompt's tokens get log-probabilities too."""
        return False

    def cache_labels(self) -> list[str | int | None]:
        """List the fields by which one application keeps its own users' caches apart."""
        return [self.cache_salt, self.prompt_cache_key, self.safety_identifier, self.user]

    def settings(self) -> dict[str, Any]:
        """Translate the fields to the arguments of `Settings.resolve`."""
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
    """A request to `POST /`."""

    prompt: str


class NamedSchema(RequestObject):
    """The `json_schema` of a `response_format`."""

    schema_: Json | None = Field(default=None, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(RequestObject):
    """The `response_format` of a completion or a chat."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def required_schema(self) -> Json | None:
        """Return the JSON schema that the answer must fit, if any."""
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None:
            raise Refusal(400, "A response_format of type json_schema needs json_schema.", param="response_format")
        return self.json_schema.schema_ or {}


class StreamOptions(RequestObject):
    """The `stream_options` of a completion or a chat."""

    include_usage: bool | None = None


class OpenAIBody(Body):
    """What completions and chat completions have in common."""

    n: int | None = Field(default=None, ge=1, le=MAX_SAMPLES)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None

    @property
    def samples(self) -> int:
        return self.n or 1

    @property
    def streamed(self) -> bool:
        return bool(self.stream)

    def settings(self) -> dict[str, Any]:
        schema = self.response_format.required_schema() if self.response_format else None
        if schema is None:
            return super().settings()
        if super().settings()["json_schema"] is not None:
            raise Refusal(400, "Give response_format or json_schema, not both.", param="json_schema")
        return super().settings() | {"json_schema": schema}


class CompletionBody(OpenAIBody):
    """A request to /v1/completions."""

    prompt: str | Ids | Texts | Annotated[list[Ids], Field(fail_fast=True)]
    logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool | None = None
    best_of: int | None = None

    @field_validator("logprobs", mode="before")
    @classmethod
    def _allow_the_chat_spelling(cls, value: Any) -> Any:
        return (0 if value else None) if isinstance(value, bool) else value

    @property
    def top(self) -> int | None:
        return self.logprobs

    @property
    def scores_prompt(self) -> bool:
        return bool(self.echo) and self.logprobs is not None

    def prompts(self) -> list[Any]:
        """List the prompts, each a text or a list of token ids."""
        is_several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if is_several else [self.prompt]

    def settings(self) -> dict[str, Any]:
        if self.best_of not in (None, self.n or 1):
            raise not_supported("best_of")
        return super().settings()


class ChatBody(OpenAIBody, ChatOptions):
    """A request to /v1/chat/completions."""

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = Field(default=None, ge=0)
    separate_reasoning: bool | None = None
    """SGLang's field: `--reasoning`, for one request."""
    logprobs: bool | None = None
    top_logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)

    @property
    def top(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs else None

    def splits_thinking(self, default: bool) -> bool:
        """Return whether thinking goes into `reasoning_content`. `default` is the server's choice."""
        return default if self.separate_reasoning is None else self.separate_reasoning

    def settings(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise not_supported("top_logprobs without logprobs")
        given = super().settings()
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        switches = self.template_switches(given["chat_template_kwargs"])
        return given | {"max_new_tokens": limit, "chat_template_kwargs": switches}


class TokenizeBody(ChatOptions):
    """A request to /tokenize."""

    prompt: str | None = None
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)] | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    return_token_strs: bool | None = None
    chat_template_kwargs: Json | None = None


class DetokenizeBody(RequestObject):
    """A request to /detokenize."""

    tokens: Ids
