"""From a chat request to its prompt, its settings, and what to look for in its answers."""

import asyncio
from typing import NamedTuple

from kvport.server.bodies import ChatBody
from kvport.server.errors import Refusal
from kvport.server.service import Service
from kvport.settings import CONSTRAINTS, Settings
from kvport.text.answer import AnswerForm
from kvport.text.chat_template import ChatTemplate
from kvport.text.markers import Markers
from kvport.text.prompts import Messages
from kvport.text.reasoning import thinking_marks
from kvport.text.tools.prompting import with_tools
from kvport.text.turns import turns_of


class ChatTask(NamedTuple):
    prompt: Messages
    settings: Settings
    form: AnswerForm


async def chat_task(service: Service, body: ChatBody, settings: Settings) -> ChatTask:
    if service.reasoning or body.involves_tools:  # These run the template.
        return await asyncio.to_thread(_task, service, body, settings)
    return _task(service, body, settings)


def _task(service: Service, body: ChatBody, settings: Settings) -> ChatTask:
    messages, tools = [message.for_template() for message in body.messages], body.offered_tools()
    variables, form = settings.chat_template_kwargs, AnswerForm()
    if body.involves_tools:
        messages, own, calls = with_tools(ChatTemplate.of(service.info), messages, tools)
        variables = variables | own
        if tools:
            form = AnswerForm(calls=calls, tools=body.callable_tools(), several=body.allows_several_calls)
            settings = _holding_calls(service, body, settings, form)
    prompt = Messages(messages, variables)
    if service.reasoning and (marks := thinking_marks(template := ChatTemplate.of(service.info))):
        is_open = marks.is_open(template.render(messages, True, variables))
        if not settings.constrained:
            form = form._replace(thinking=marks, thinking_open=is_open)
        elif is_open:  # A constraint holds from the first token, so there is no room to think.
            prompt = Messages(messages, variables, f"{marks.closing}\n\n")
    return ChatTask(prompt, settings, form)


def _holding_calls(service: Service, body: ChatBody, settings: Settings, form: AnswerForm) -> Settings:
    """A call that must come is held to its schema. So is one that may come in place of constrained JSON."""
    if settings.constrained and settings.json_schema is None:
        raise Refusal(400, "With tools, the only other constraint may be a JSON schema.", param="tools")
    if not (body.requires_call or settings.constrained):
        return settings
    assert form.calls
    tokenizer = service.tokenizer
    special = {text: token for text, token in tokenizer.whole_tokens.items() if token in tokenizer.special_ids}
    grammar = form.calls.grammar(
        form.tools,
        Markers(special),
        {*service.info.eos_ids, *turns_of(tokenizer, service.info).end_ids},
        several=form.several,
        or_else=None if body.requires_call else settings.json_schema,
    )
    return settings.model_copy(update=dict.fromkeys(CONSTRAINTS) | {"grammar": grammar})
