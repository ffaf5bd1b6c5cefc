"""Decides, for a chat and its tools, the template's input, the constraint on the answer and the way to read it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from kvport.format.manifest import Manifest
from kvport.settings import CONSTRAINTS, Settings
from kvport.text.answer import AnswerForm
from kvport.text.chat.atoms import starts_with_tag
from kvport.text.chat.markers import Markers, TurnMarks, turn_marks
from kvport.text.chat.messages import ToolOffer
from kvport.text.chat.template import ASKED, ChatTemplate
from kvport.text.chat.thinking import thinking_marks
from kvport.text.tools.learning import conventions_of
from kvport.text.tools.prompting import with_tools
from kvport.text.tools.samples import CallStyle, framing_of
from kvport_common.errors import KvportError

if TYPE_CHECKING:
    from kvport.text.tokenizers import Tokenizer

Json = dict[str, Any]


class AnswerPlan(NamedTuple):
    """What `plan_answer` decided."""

    messages: list[Json]
    """The messages, in the form that the template takes."""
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
    template, turns = ChatTemplate.of(info), turn_marks(tokenizer, info)
    variables, marks, calls = settings.chat_template_kwargs, thinking_marks(template), None
    if variables.get("reasoning_effort") == "none" and not template.sample([ASKED], True, reasoning_effort="none"):
        # openai-agents sends it by default, and a template with levels of its own may refuse it.
        variables = {name: value for name, value in variables.items() if name != "reasoning_effort"}
    if marks:
        messages = [_with_thinking_as(marks.field, message) for message in messages]
    if offer.tools or any(message["role"] == "tool" or message.get("tool_calls") for message in messages):
        messages, own, calls = with_tools(template, messages, offer.tools)
        variables = variables | own
    conventions = conventions_of(template) if calls else None
    prompt = marks and (template.sample(messages, True, **variables) or template.sample([ASKED], True, **variables))
    form = AnswerForm.of(settings)._replace(
        thinking=marks,
        thinking_open=bool(marks and prompt and marks.is_open(prompt)),
        calls=calls if offer.tools else None,
        tools=offer.callable,
        several=offer.several,
        framing=framing_of(template, conventions.style if conventions else CallStyle()),
        thinking_in_content=not (reasoning or (marks and marks.is_message)),
        end_text=turns.end_text if turns.end_text in settings.stop else None,
    )
    settings = _with_end_tokens(
        settings, form, turns, info, conventions.turn_end if conventions and offer.tools else ""
    )
    form = _with_closing_marks(
        form, conventions.closing if conventions else "", turns, {*info.eos_ids, *settings.stop_token_ids}
    )
    if not (settings.constrained or offer.required or offer.strict & offer.callable.keys()):
        return AnswerPlan(messages, variables, "", settings, form)

    # Thinking that stays in the content has no place in an answer that must be calls, or fit a constraint.
    has_no_room = (settings.constrained or offer.required) and form.thinking_in_content
    start = f"{marks.closing}\n\n" if marks and has_no_room and form.thinking_open else ""
    if has_no_room or (marks and prompt and marks.is_closed(prompt)):
        form = form._replace(thinking=None, thinking_open=False)
    form = form._replace(is_constrained=True)
    if form.calls or form.thinking or form.framing.header:
        grammar = _grammar(form, offer, settings, tokenizer, {*info.eos_ids, *settings.stop_token_ids})
        settings = settings.model_copy(update=dict.fromkeys(CONSTRAINTS) | {"grammar": grammar})
    return AnswerPlan(messages, variables, start, settings, form)


def _with_thinking_as(field: str, message: Json) -> Json:
    return message | {field: thinking} if (thinking := message.get("reasoning_content")) else message


def _with_end_tokens(
    settings: Settings, form: AnswerForm, turns: TurnMarks, info: Manifest, after_calls: str
) -> Settings:
    """Add the token that ends a turn of calls, and take out those that only end one message of several."""

    def tokens_in(*texts: str | None) -> set[int]:
        return {part for text in texts for part in turns.markers.split(text or "") if isinstance(part, int)}

    inner = tokens_in(form.thinking.closing if form.thinking else "", form.calls.between if form.calls else "")
    ends = [token for token in settings.stop_token_ids if token not in inner.intersection(turns.end_ids)]
    ends = ends if ends or info.eos_ids else list(settings.stop_token_ids)
    ends += tokens_in("" if settings.ignore_eos else after_calls).difference(info.eos_ids, ends)
    return settings.model_copy(update={"stop_token_ids": tuple(ends)})


def _with_closing_marks(form: AnswerForm, after_calls: str, turns: TurnMarks, end_ids: set[int]) -> AnswerForm:
    """Expect the marks that some templates write between an answer and the token that ends it."""

    def before_end(text: str) -> str:
        ends = [
            turns.markers.spelling(part)
            for part in turns.markers.split(text)
            if isinstance(part, int) and part in end_ids
        ]
        marks = text.partition(ends[0])[0].strip() if ends else ""
        return marks if starts_with_tag(marks) else ""

    if marks := before_end(form.framing.closing):
        form = form._replace(framing=form.framing._replace(endings=(*form.framing.endings, marks)))
    if form.calls and (marks := before_end(after_calls)):
        form = form._replace(calls=replace(form.calls, tail=form.calls.tail + marks))
    return form


def _grammar(form: AnswerForm, offer: ToolOffer, settings: Settings, tokenizer: Tokenizer, end_ids: set[int]) -> str:
    """Write the grammar of the whole answer, and refuse it by the name of the part that llguidance does not take."""
    from kvport.text.constraints.grammar import Grammar, grammar_of, require_all_usable
    from kvport.text.tools.answer_grammar import answer_grammar
    from kvport.text.tools.lark_rules import LarkRules

    if form.calls and settings.constrained and settings.json_schema is None:
        raise KvportError("With tools, the only other constraint may be a JSON schema.")
    special = {text: token for text, token in tokenizer.whole_tokens.items() if token in tokenizer.special_ids}
    rules, text = LarkRules(Markers(special), end_ids), None
    if settings.constrained and not offer.required:
        own = grammar_of(settings)
        own.require_usable()
        text = rules.named(f"%lark {{\n{own.lark}\n}}")
    may_talk = not (settings.constrained or offer.required)
    held = {name: None if may_talk and name not in offer.strict else schema for name, schema in offer.callable.items()}
    require_all_usable({f"schema of the tool {name}": schema for name, schema in held.items() if schema})
    grammar = Grammar(answer_grammar(rules, form, held, text=text, may_talk=may_talk), "grammar for these tools")
    grammar.require_usable()
    return grammar.lark


def format_notices(info: Manifest, reasoning: bool) -> list[str]:
    """Return what a server should say at its start about the model's tool calls and thinking."""
    template, notices = ChatTemplate.of(info) if info.chat_template else None, []
    if template and not conventions_of(template):
        notices.append("Tool calls use the plain JSON form, as no format could be learned from the chat template.")
    if reasoning and not (template and thinking_marks(template)):
        notices.append("Warning: --reasoning does nothing here, as the model has no chat template that marks thinking.")
    return notices
