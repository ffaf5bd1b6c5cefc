"""From a chat and its tools to the template's input, the constraint on the answer, and the way to read that answer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from kvport.errors import KvportError
from kvport.format.manifest import Manifest
from kvport.settings import CONSTRAINTS, Settings
from kvport.text.answer import AnswerForm
from kvport.text.chat_template import ChatTemplate
from kvport.text.markers import Markers
from kvport.text.reasoning import thinking_marks
from kvport.text.tools.learning import habits_of
from kvport.text.tools.prompting import with_tools
from kvport.text.turns import turns_of

if TYPE_CHECKING:
    from kvport.text.tokenizers import Tokenizer

Json = dict[str, Any]


class ToolOffer(NamedTuple):
    """The tools of one request, and what it asks of their calls."""

    tools: Sequence[Json] = ()
    """What the model is shown, in the shape of OpenAI's chat API."""
    callable: Mapping[str, Json] = MappingProxyType({})
    """The tools that may be called, each with the schema of its arguments."""
    strict: frozenset[str] = frozenset()
    required: bool = False
    several: bool = True


class AnswerPlan(NamedTuple):
    messages: list[Json]
    """In the form that the template takes."""
    variables: Mapping[str, Any]
    answer_start: str
    """Text to put after the rendered prompt."""
    settings: Settings
    form: AnswerForm


def plan_answer(
    messages: list[Json],
    settings: Settings,
    tokenizer: Tokenizer,
    info: Manifest,
    offer: ToolOffer = ToolOffer(),  # noqa: B008
    *,
    reasoning: bool = False,
) -> AnswerPlan:
    """Decide how to prompt for an answer, constrain it and read it. `reasoning` keeps thinking out of the content."""
    template, variables, form, start = ChatTemplate.of(info), settings.chat_template_kwargs, AnswerForm(), ""
    if offer.tools or any(message["role"] == "tool" or message.get("tool_calls") for message in messages):
        messages, own, calls = with_tools(template, messages, list(offer.tools))
        variables = variables | own
        if offer.tools:
            form = AnswerForm(calls=calls, tools=offer.callable, several=offer.several)
            if settings.constrained and settings.json_schema is None:
                raise KvportError("With tools, the only other constraint may be a JSON schema.")
            if offer.required or settings.constrained:
                special = {text: id_ for text, id_ in tokenizer.whole_tokens.items() if id_ in tokenizer.special_ids}
                ends = {*info.eos_ids, *turns_of(tokenizer, info).end_ids}
                or_else = None if offer.required else settings.json_schema
                grammar = calls.grammar(form.tools, Markers(special), ends, several=form.several, or_else=or_else)
                settings = settings.model_copy(update=dict.fromkeys(CONSTRAINTS) | {"grammar": grammar})
    if reasoning and (marks := thinking_marks(template)):
        is_open = marks.is_open(template.render(messages, True, variables))
        if not settings.constrained:
            form = form._replace(thinking=marks, thinking_open=is_open)
        elif is_open:
            start = f"{marks.closing}\n\n"
    return AnswerPlan(messages, variables, start, settings, form)


def format_notices(info: Manifest, reasoning: bool) -> list[str]:
    """What a server should say at its start about the model's tool calls and thinking."""
    template, notices = ChatTemplate.of(info) if info.chat_template else None, []
    if template and not habits_of(template):
        notices.append("Tool calls use the plain JSON form, as no format could be learned from the chat template.")
    if reasoning and not (template and thinking_marks(template)):
        notices.append("Warning: --reasoning does nothing here, as the model has no chat template that marks thinking.")
    return notices
