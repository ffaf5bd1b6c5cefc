"""How many chat templates' tool calls are read back, for docs/tools.md.

    python benchmarks/tool_templates.py FOLDER...

Each `.jinja` file that writes calls counts once for each distinct text. transformers renders what a model trained on
it would write for one call, two, and thinking with a call. kvport must give that message back, whole and token by
token. The same texts must also pass the grammars of a required call and of strict tools.
"""

import json
import re
import sys
from pathlib import Path

import numpy as np
import tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from kvport import KvportError, Settings
from kvport.format.manifest import Findings, Manifest
from kvport.text.answer import AnswerReader
from kvport.text.chat.messages import ChatPrompt, Message, ToolOffer
from kvport.text.chat.template import shared_start
from kvport.text.constraints.grammar import grammar_of
from kvport.text.constraints.matcher import GrammarConstraint
from kvport.text.prompts import encode_prompt
from kvport.text.tokenizers import load_tokenizer
from kvport.text.tokenizers.utf8 import ByteTokenizer
from kvport.text.tools.plan import format_notices

ASK = {"role": "user", "content": "Will it rain?"}
SCHEMAS = {
    "forecast": {
        "days": {"type": "integer"},
        "hourly": {"type": "boolean"},
        "kinds": {"type": "array", "items": {"type": "string"}},
        "town": {"type": "string"},
    },
    "save_note": {"code": {"type": "string"}, "text": {"type": "string"}},
}
SCHEMAS = {
    name: {
        "type": "object",
        "properties": {key: schema | {"description": key} for key, schema in properties.items()},
        "required": list(properties),
    }
    for name, properties in SCHEMAS.items()
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
CALLS = [
    ("forecast", {"days": 2, "hourly": True, "kinds": ["rain", "wind"], "town": "São Paulo"}),
    ("save_note", {"code": "007", "text": 'Say "hi", then <b>{go}</b>.\n  Twice.'}),
]
THOUGHT = "I need the forecast."
SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
TOKEN = re.compile(
    r"<[|｜][^<>\s]+>|<[^<>\s]+[|｜]>|\[[A-Z_]{4,}\]|</?s>|<SPECIAL_\d+>|\[e~\[|<seed:eos>|<sep>|<\w*end_of_\w+>"
)


def render(source, messages, switches):
    try:
        text = render_jinja_template(
            [[ASK, *messages]], TOOLS, chat_template=source, add_generation_prompt=not messages, **SPECIAL, **switches
        )[0][0]
    except Exception:
        return ""
    return text.rpartition(ASK["content"])[2]


def render_calls(source, calls, thought, switches):
    """Render the assistant's message, with the arguments as a mapping or, where that fails, as text."""
    fields = dict.fromkeys(["reasoning_content", "reasoning", "thinking"], thought) if thought else {}
    for form in (dict, json.dumps):
        listed = [
            {"id": f"abcdefgh{n}", "type": "function", "function": {"name": name, "arguments": form(arguments)}}
            for n, (name, arguments) in enumerate(calls)
        ]
        if text := render(source, [{"role": "assistant", "content": "", "tool_calls": listed} | fields], switches):
            return text
    return ""


def continuation(prompt, whole, with_thought):
    """Return what a model writes after the prompt, which may open or close thinking that an earlier turn lacks."""
    if not whole.startswith(prompt) and with_thought.startswith(prompt) and THOUGHT in with_thought:
        whole = with_thought.replace(THOUGHT, "")
    shared = shared_start(prompt, whole)
    if shared == prompt:
        return whole[len(prompt) :]
    text = whole[len(re.sub(r"<[^<>\s]*$", "", shared)) :].lstrip()
    if prompt.rstrip().endswith("<think>") and "</think>" not in text:
        return f"</think>{text}"
    last = re.findall(r"<[^<>\s]+>|^", prompt)[-1]
    return text.partition(last)[2] if last and last in text[:100] else text


def end_tokens(source):
    """Guess what a generation config would list: the token that ends any turn, or else each kind of turn's own."""
    after_text = TOKEN.findall(render(source, [{"role": "assistant", "content": "Dry."}], {}).partition("Dry.")[2])
    after_call = TOKEN.findall(render_calls(source, CALLS[:1], "", {}).rpartition("Paulo")[2])
    shared = [token for token in after_text if token in after_call][:1]
    is_inner = after_text and render_calls(source, CALLS[:1], THOUGHT, {}).partition(THOUGHT)[2].startswith(
        after_text[0]
    )
    return {"</s>", *(shared or ([] if is_inner else after_text[:1]))}


def faults(source):
    """Return what is not read back, and what the grammars refuse."""
    ends = end_tokens(source)
    core = tokenizers.Tokenizer.from_str(ByteTokenizer().tokenizer_json())
    samples = source + render_calls(source, CALLS[:1], THOUGHT, {})
    core.add_special_tokens(sorted({*TOKEN.findall(samples), *ends}))
    spec = {"kind": "tokenizers", "json": core.to_str()}
    info = Manifest(
        source="template",
        family="template",
        parameters=0,
        context_length=1 << 20,
        vocab_size=core.get_vocab_size(),
        cache="kv",
        findings=Findings(causal=True, length_independent=True, row_independent=True),
        chat_template=source,
        special_tokens=SPECIAL,
        tokenizer=spec,
        eos_ids=[core.token_to_id(end) for end in ends],
    )
    if format_notices(info, False):
        return ["plain form"], []
    tokenizer, unread, refused = load_tokenizer(spec), [], []
    thinking = {"enable_thinking": True, "thinking": True, "reasoning_effort": "high"}
    for name, calls, thought, switches in (
        ("one", CALLS[:1], "", {}),
        ("two", CALLS, "", {}),
        ("thinking", CALLS[1:], THOUGHT, thinking),
    ):
        whole = render_calls(source, calls, thought, switches)
        if thought not in whole or not all(own in whole for own, _ in calls):
            continue  # The template does not write this.
        text = continuation(render(source, [], switches), whole, render_calls(source, calls, THOUGHT, switches))
        offer = ToolOffer(TOOLS, SCHEMAS)
        for kind, own in (
            ("", offer),
            ("required", offer._replace(required=True)),
            ("strict", offer._replace(strict=frozenset(SCHEMAS))),
            ("one strict", offer._replace(strict=frozenset(["save_note"]))),
        ):
            chat = ChatPrompt([Message(**ASK)], own, split_thinking=True)
            prompt = encode_prompt(chat, Settings(chat_template_kwargs=switches), tokenizer, info)
            end_ids = [*info.eos_ids, *prompt.settings.stop_token_ids]
            ids = [*core.encode(text.strip()).ids, end_ids[0]]
            ids = ids[: next(n for n, token in enumerate(ids) if token in end_ids)]
            if not kind and not reads_back(prompt.form, tokenizer, ids, thought, calls):
                unread.append(name)
            if kind and (left := not_allowed(prompt.settings, tokenizer, ids, end_ids)) is not None:
                refused.append(f"{name}/{kind} at {left[:20]!r}")
    return unread, refused


def reads_back(form, tokenizer, ids, thought, calls):
    decoder = tokenizer.stream()
    streamed = [decoder.push(token) for token in ids]
    for texts in (["".join(streamed)], streamed):
        reader = AnswerReader(form)
        thoughts, contents, found = zip(
            *[*(reader.push(text, False) for text in texts), reader.push("", True)], strict=True
        )
        read = [(call.name, call.arguments) for call in found[-1]]
        if json.dumps(["".join(thoughts).strip(), "".join(contents).strip(), read]) != json.dumps([thought, "", calls]):
            return False
    return True


def not_allowed(settings, tokenizer, ids, end_ids):
    """Return the text from the first token that the grammar does not allow, or None if it allows them all."""
    constraint = GrammarConstraint(tokenizer, grammar_of(settings), end_ids, tokenizer.size)
    for n, token in enumerate([*ids, end_ids[0]]):
        if constraint.finished:
            return tokenizer.decode(ids[n:]).strip() or None
        logits = np.zeros(tokenizer.size)
        constraint.mask(logits)
        if logits[token]:
            return tokenizer.decode(ids[n:])
        constraint.accept(token)
    return None


def main():
    paths = [path for folder in sys.argv[1:] for path in sorted(Path(folder).glob("*.jinja"))]
    by_text = {"".join(path.read_text("utf-8").split()): path for path in reversed(paths)}
    count = read = held = 0
    for path in sorted(by_text.values()):
        source = path.read_text("utf-8")
        if "Paulo" not in render_calls(source, CALLS[:1], "", {}):
            continue
        try:
            unread, refused = faults(source)
        except KvportError as error:
            unread, refused = [str(error)], []
        count, read, held = count + 1, read + (not unread), held + (not unread and not refused)
        print(f"{path.parent.name}/{path.stem}:", ", ".join(unread) or "read back", *refused[:2], flush=True)
    print(f"{read} of {count} are read back. The grammars allow the very text of {held}.")


if __name__ == "__main__":
    main()
