"""The settings of one generation, shared by the library, the commands and the server."""

import difflib
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator, model_validator
from pydantic_core import ErrorDetails

from kvport.errors import KvportError

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_LISTED = 1 << 18
"""Entries in a setting that lists tokens, words or choices."""
MAX_WORD_TOKENS = 64
MAX_GRAMMAR_CHARACTERS = 1 << 20
"""In a schema, a grammar, or all choices together."""
MAX_REGEX_CHARACTERS = 1 << 15
MAX_CHOICES = 1 << 14

CONSTRAINTS = ("json_schema", "regex", "choices", "grammar")
_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")

Overflow = Literal["slide", "shift", "stop", "continue"]
StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
TokenId = Annotated[int, Field(ge=0, lt=1 << 31)]
Word = Annotated[tuple[TokenId, ...], Field(min_length=1, max_length=MAX_WORD_TOKENS)]


class Settings(BaseModel):
    """How to generate. The values here apply when neither the caller nor the model's file gives one."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    max_new_tokens: int = Field(default=256, ge=0)
    temperature: float = Field(default=1.0, ge=0, le=1e6)
    """0 is greedy."""
    top_k: int = Field(default=0, ge=0)
    """0 is no limit."""
    top_p: float = Field(default=1.0, ge=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    repetition_penalty: float = Field(default=1.0, ge=0.01, le=100)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    seed: int | None = Field(default=None, ge=0, lt=1 << 64)
    stop: tuple[StopString, ...] = Field(default=(), max_length=MAX_STOP_STRINGS)
    ignore_eos: bool = False
    overflow: Overflow = "slide"
    speculate: bool = True
    json_schema: dict[str, Any] | None = None
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field(default={}, max_length=MAX_LISTED)
    suppress_tokens: tuple[TokenId, ...] = Field(default=(), max_length=MAX_LISTED)
    bad_words_ids: tuple[Word, ...] = Field(default=(), max_length=MAX_LISTED)
    min_new_tokens: int = Field(default=0, ge=0)
    no_repeat_ngram_size: int = Field(default=0, ge=0, le=MAX_WORD_TOKENS)
    """0 allows any repeat."""
    stop_token_ids: tuple[TokenId, ...] = Field(default=(), max_length=MAX_LISTED)
    """End tokens beside the model's own. `ignore_eos` leaves these in force."""
    regex: str | None = Field(default=None, min_length=1, max_length=MAX_REGEX_CHARACTERS)
    choices: tuple[str, ...] | None = Field(default=None, min_length=1, max_length=MAX_CHOICES)
    grammar: str | None = Field(default=None, min_length=1, max_length=MAX_GRAMMAR_CHARACTERS)
    chat_template_kwargs: dict[str, Any] = {}
    """A chat template's switches, such as `enable_thinking`."""

    def __hash__(self) -> int:
        return hash(tuple(value for _, value in self if not isinstance(value, dict)))

    @property
    def constrained(self) -> bool:
        return any(getattr(self, name) is not None for name in CONSTRAINTS)

    @classmethod
    def resolve(cls, defaults: Mapping[str, Any], /, **given: Any) -> Self:
        """Take `given`, and `defaults` for what it leaves out or sets to None."""
        for name in given:
            if name not in cls.model_fields:
                raise KvportError(_describe_unknown(name))
        # A newer exporter may have stored a default that this version has no use for.
        known = {name: value for name, value in defaults.items() if name in cls.model_fields}
        if any(given.get(name) is not None for name in CONSTRAINTS):
            known |= dict.fromkeys(CONSTRAINTS)
        values = {name: value for source in (known, given) for name, value in source.items() if value is not None}
        switches = known.get("chat_template_kwargs"), given.get("chat_template_kwargs")
        if isinstance(switches[0], dict) and isinstance(switches[1], dict):
            values["chat_template_kwargs"] = switches[0] | switches[1]
        try:
            return cls(**values)
        except ValidationError as error:
            raise KvportError(_describe_invalid(error.errors()[0])) from None

    @field_validator("stop", mode="before")
    @classmethod
    def _allow_one_string(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value

    @field_validator("choices")
    @classmethod
    def _limit_choices(cls, value: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if value and sum(map(len, value)) > MAX_GRAMMAR_CHARACTERS:
            raise ValueError(f"together they are over the limit of {MAX_GRAMMAR_CHARACTERS:,} characters")
        return value

    @field_validator("chat_template_kwargs")
    @classmethod
    def _keep_the_conversation(cls, value: dict[str, Any]) -> dict[str, Any]:
        if taken := [name for name in _OWN_VARIABLES if name in value]:
            raise ValueError(f"kvport sets {taken[0]} itself")
        return value

    @model_validator(mode="after")
    def _allow_one_constraint(self) -> Self:
        if len(given := [name for name in CONSTRAINTS if getattr(self, name) is not None]) > 1:
            raise ValueError(f"Give {given[0]} or {given[1]}, not both.")
        return self

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_booleans_as_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[info.field_name or ""].annotation is not bool:
            raise ValueError("it is not a switch")
        return value


def _describe_unknown(name: str) -> str:
    near = difflib.get_close_matches(name, Settings.model_fields, n=1)
    hint = f"Did you mean {near[0]}?" if near else f"The settings are {', '.join(Settings.model_fields)}."
    return f"There is no setting {reprlib.repr(name)}. {hint}"


def _describe_invalid(error: ErrorDetails) -> str:
    reason = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if not error["loc"]:
        return reason
    return f"{error['loc'][0]} cannot be {reprlib.repr(error['input'])}: {reason[0].lower()}{reason[1:]}."
