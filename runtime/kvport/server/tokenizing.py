"""Answers the routes that only use the tokenizer, in vLLM's shapes."""

from kvport.server.bodies import DetokenizeBody, Json, TokenizeBody
from kvport.server.errors import Refusal
from kvport.server.service import Service
from kvport.text.chat.messages import ChatPrompt
from kvport.text.prompts import checked_ids, encode_prompt, text_ids


def tokenize(service: Service, body: TokenizeBody) -> Json:
    """Answer with the ids that the generating routes would make of the same prompt or messages."""
    tokenizer = service.tokenizer
    if body.messages is not None and body.prompt is None:
        ids = (tokenizer.prefix_ids if body.add_special_tokens else []) + _chat_ids(service, body)
    elif body.prompt is None or body.messages is not None:
        raise Refusal(400, "Give prompt or messages.", param="prompt")
    elif body.add_special_tokens is False:
        ids = tokenizer.encode(body.prompt, add_special_tokens=False)
    else:
        ids = text_ids(body.prompt, tokenizer)
    names = list(map(tokenizer.label, ids)) if body.return_token_strs else None
    return {"count": len(ids), "max_model_len": service.info.context_length, "tokens": ids, "token_strs": names}


def _chat_ids(service: Service, body: TokenizeBody) -> list[int]:
    settings = service.settings({"chat_template_kwargs": body.template_switches(body.chat_template_kwargs)}, {})
    settings = settings.model_copy(update={"overflow": "slide"})  # Clients ask here whether a prompt is too long.
    prompt = ChatPrompt(body.messages or (), body.offer(), body.add_generation_prompt is not False, service.reasoning)
    return encode_prompt(prompt, settings, service.tokenizer, service.info).ids


def detokenize(service: Service, body: DetokenizeBody) -> Json:
    """Answer with the text of the ids."""
    return {"prompt": service.tokenizer.decode(checked_ids(body.tokens, service.info.vocab_size))}


def tokenizer_info(service: Service) -> Json:
    """Answer what lm-evaluation-harness asks before it uses the two routes above."""
    info, label = service.info, service.tokenizer.label
    listed = {"bos_token": info.start_ids, "eos_token": info.eos_ids or info.start_ids}
    named = {name: label(ids[0]) for name, ids in listed.items() if ids} | info.special_tokens
    return named | {"chat_template": info.chat_template, "model_max_length": info.context_length}
