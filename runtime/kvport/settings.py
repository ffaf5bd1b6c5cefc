"""Defines the settings of a generation: the one schema behind the library, the commands, `batch` and the server."""

import difflib
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator, model_validator
from pydantic_core import ErrorDetails

from kvport_common.errors import KvportError

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_LISTED = 1 << 18
"""The most token ids in one setting, such as all banned words together."""
MAX_WORD_TOKENS = 64
MAX_GRAMMAR_CHARACTERS = 1 << 20
"""The most characters in a schema, a grammar, or all choices together."""
MAX_REGEX_CHARACTERS = 1 << 15
MAX_CHOICES = 1 << 14

CONSTRAINTS = ("json_schema", "regex", "choices", "grammar")
_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")

Overflow = Literal["slide", "shift", "stop", "continue"]
StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
TokenId = Annotated[int, Field(ge=0, lt=1 << 31)]
Word = Annotated[tuple[TokenId, ...], Field(min_length=1, max_length=MAX_WORD_TOKENS, fail_fast=True)]
Bias = Annotated[float, Field(ge=-100, le=100)]


@dataclass(frozen=True)
class Use:
    """Where a setting can be given beside Python, and how its flag differs from what its name and type imply."""

    in_file: bool = True
    """Whether an exported file may store it as a default."""
    in_request: bool = True
    """Whether an HTTP request may set it under this name."""
    beside_prompt: bool = False
    """Whether `batch` reads it as a field of the line itself. Give this to no new setting: that would take a field
    away from the data sets that have one of that name."""
    flag: str | None = None
    aliases: tuple[str, ...] = ()
    metavar: str | None = None
    """For `FILE`, the flag names a file that holds the value."""


_BESIDE_PROMPT = Use(beside_prompt=True)


class SettingError(KvportError):
    """A setting has a value that it cannot take."""

    def __init__(self, message: str, name: str | None = None) -> None:
        super().__init__(message)
        self.name = name


class Settings(BaseModel):
    """How to generate. The values here apply when neither the caller nor the model's file gives one.

    This is the only list of settings. The commands' flags, the server's request bodies, the fields of `batch` and the
    defaults that a file may store are all derived from these fields and their `Use`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    max_new_tokens: Annotated[int, Use(in_request=False, beside_prompt=True, aliases=("--max-tokens",))] = Field(
        default=256, ge=0, description="The most tokens to generate."
    )
    temperature: Annotated[float, _BESIDE_PROMPT] = Field(
        default=1.0, ge=0, le=1e6, description="Higher is more varied; 0 is greedy."
    )
    top_k: Annotated[int, _BESIDE_PROMPT] = Field(
        default=0, ge=0, description="Draw from this many best tokens; 0 is all."
    )
    top_p: Annotated[float, _BESIDE_PROMPT] = Field(
        default=1.0, ge=0, le=1, description="Draw from the best tokens that together hold this probability."
    )
    min_p: Annotated[float, _BESIDE_PROMPT] = Field(
        default=0.0, ge=0, le=1, description="Leave out tokens less likely than this share of the best."
    )
    repetition_penalty: Annotated[float, _BESIDE_PROMPT] = Field(
        default=1.0, ge=0.01, le=100, description="Above 1, discourages tokens seen so far."
    )
    presence_penalty: Annotated[float, _BESIDE_PROMPT] = Field(
        default=0.0, ge=-2, le=2, description="Subtracted from the logit of a token already generated."
    )
    frequency_penalty: Annotated[float, _BESIDE_PROMPT] = Field(
        default=0.0, ge=-2, le=2, description="Subtracted from a token's logit each time it is generated."
    )
    seed: Annotated[int | None, Use(in_file=False, beside_prompt=True)] = Field(
        default=None, ge=0, lt=1 << 64, description="Makes the output repeatable."
    )
    stop: Annotated[tuple[StopString, ...], Use(beside_prompt=True, aliases=("--stop-string",))] = Field(
        default=(), max_length=MAX_STOP_STRINGS, description="End just before this text."
    )
    ignore_eos: Annotated[bool, _BESIDE_PROMPT] = Field(default=False, description="Go on past the model's end tokens.")
    overflow: Annotated[Overflow, Use(in_request=False, beside_prompt=True)] = Field(
        default="slide",
        description="Past the context: rerun the last window, drop its older half, end, or go on if the model can.",
    )
    speculate: Annotated[bool, _BESIDE_PROMPT] = Field(
        default=True, description="Speculative decoding: verify several draft tokens in one pass."
    )
    json_schema: Annotated[dict[str, Any] | None, Use(in_file=False, beside_prompt=True, metavar="FILE")] = Field(
        default=None, description="Write JSON that fits this schema."
    )
    regex: Annotated[str | None, Use(metavar="PATTERN")] = Field(
        default=None,
        min_length=1,
        max_length=MAX_REGEX_CHARACTERS,
        description="Write a text that matches this regular expression.",
    )
    choices: tuple[str, ...] | None = Field(
        default=None, min_length=1, max_length=MAX_CHOICES, description="Write one of these texts."
    )
    grammar: Annotated[str | None, Use(metavar="FILE")] = Field(
        default=None,
        min_length=1,
        max_length=MAX_GRAMMAR_CHARACTERS,
        description="Write a text of this grammar, in llguidance's form of Lark.",
    )
    logit_bias: Annotated[dict[TokenId, Bias], Use(metavar="ID=BIAS")] = Field(
        default={}, max_length=MAX_LISTED, description="Add -100 to 100 to a token's logit."
    )
    suppress_tokens: Annotated[tuple[TokenId, ...], Use(metavar="ID")] = Field(
        default=(), max_length=MAX_LISTED, fail_fast=True, description="Never write this token."
    )
    bad_words_ids: Annotated[tuple[Word, ...], Use(metavar="ID,ID,...")] = Field(
        default=(), max_length=MAX_LISTED, fail_fast=True, description="Never write these tokens in succession."
    )
    no_repeat_ngram_size: int = Field(
        default=0, ge=0, le=MAX_WORD_TOKENS, description="Never repeat a run of this many tokens; 0 allows any."
    )
    min_new_tokens: int = Field(default=0, ge=0, description="Allow no end token before this many.")
    stop_token_ids: Annotated[tuple[TokenId, ...], Use(metavar="ID")] = Field(
        default=(), max_length=MAX_LISTED, fail_fast=True, description="A further end token, also under --ignore-eos."
    )
    chat_template_kwargs: Annotated[dict[str, Any], Use(flag="--template-var", metavar="KEY=VALUE")] = Field(
        default={}, description="A switch of the chat template. The value is JSON, or else text."
    )

    def __hash__(self) -> int:
        return hash(tuple(value for _, value in self if not isinstance(value, dict)))

    @property
    def constrained(self) -> bool:
        """Whether the output is held to a schema, a regex, choices or a grammar."""
        return any(getattr(self, name) is not None for name in CONSTRAINTS)

    @classmethod
    def resolve(cls, defaults: Mapping[str, Any], /, **given: Any) -> Self:
        """Check and return the `given` settings, with `defaults` for those that are left out or None."""
        values = overridden(defaults, given)
        try:
            return cls(**values)
        except ValidationError as error:
            first = error.errors()[0]
            raise SettingError(_describe_invalid(first), str(first["loc"][0]) if first["loc"] else None) from None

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

    @field_validator("bad_words_ids")
    @classmethod
    def _limit_banned_words(cls, value: tuple[Word, ...]) -> tuple[Word, ...]:
        if sum(map(len, value)) > MAX_LISTED:
            raise ValueError(f"together they are over the limit of {MAX_LISTED:,} tokens")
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


USES: dict[str, Use] = {
    name: next((item for item in field.metadata if isinstance(item, Use)), Use())
    for name, field in Settings.model_fields.items()
}


def overridden(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Lay the given settings over defaults, without checking their values. None counts as not given.

    A given constraint replaces a default one of any kind, and the chat template's switches add to the default ones.
    """
    for name in given:
        if name not in USES:
            raise SettingError(_describe_unknown(name), name)
    # A newer exporter may have stored a default that this version has no use for.
    known = {name: value for name, value in defaults.items() if name in USES}
    if any(given.get(name) is not None for name in CONSTRAINTS):
        known |= dict.fromkeys(CONSTRAINTS)
    values = {name: value for source in (known, given) for name, value in source.items() if value is not None}
    switches = known.get("chat_template_kwargs"), given.get("chat_template_kwargs")
    if isinstance(switches[0], dict) and isinstance(switches[1], dict):
        values["chat_template_kwargs"] = switches[0] | switches[1]
    return values


def file_defaults(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Check and merge the defaults that `export` or `edit` writes into a file. A None in `given` removes one."""
    for name in given:
        if name in USES and not USES[name].in_file:
            raise SettingError(f"--default {name}: that belongs to one request, and a file cannot set it.", name)
    merged = {name: value for name, value in {**stored, **given}.items() if value is not None}
    Settings.resolve(merged, **given)
    return merged


def _describe_unknown(name: str) -> str:
    near = difflib.get_close_matches(name, Settings.model_fields, n=1)
    hint = f"Did you mean {near[0]}?" if near else f"The settings are {', '.join(Settings.model_fields)}."
    return f"There is no setting {reprlib.repr(name)}. {hint}"


def _describe_invalid(error: ErrorDetails) -> str:
    reason = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if not error["loc"]:
        return reason
    return f"{error['loc'][0]} cannot be {reprlib.repr(error['input'])}: {reason[0].lower()}{reason[1:]}."
