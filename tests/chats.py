"""Chat templates of our own in the styles of well-known ones, their tokenizer, and a model that follows a script."""

import numpy as np
import tokenizers

from kvport.text.tokenizers import load_tokenizer
from kvport.text.tokenizers.utf8 import ByteTokenizer
from toy import toy_session

_TOOLS = "{% if tools %}<|turn|>tools\n{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}<|over|>{% endif %}"


def _template(calls, thinking="", asking="", check=""):
    return (
        _TOOLS
        + "{% for m in messages %}"
        + check
        + "<|turn|>{{ m.role }}\n"
        + thinking
        + "{{ m.content }}{% if m.tool_calls %}"
        + calls
        + "{% endif %}<|over|>{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n"
        + asking
        + "{% endif %}"
    )


_EACH, _END = "{% for call in m.tool_calls %}{% set f = call.function %}", "{% endfor %}"
_OBJECT = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}'
_TAGGED = _EACH + "{{ '\n' if m.content or not loop.first }}<call>\n" + _OBJECT + "}\n</call>" + _END
STYLES = {
    "qwen and hermes": _template(_TAGGED),
    "qwen 3": _template(
        _TAGGED,
        thinking="{% if m.role == 'assistant' and loop.last %}"
        "<ponder>\n{{ m.reasoning_content }}\n</ponder>\n\n{% endif %}",
        asking="{% if ponder is defined %}{{ '<ponder>\n' if ponder else '<ponder>\n\n</ponder>\n\n' }}{% endif %}",
    ),
    "qwen coder": _template(
        _EACH + "{{ '\n' if not loop.first }}<call>\n<f={{ f.name }}>\n{% for key, value in f.arguments.items() %}"
        "<p={{ key }}>\n{{ value | tojson if value is mapping else value }}\n</p>\n{% endfor %}</f>\n</call>" + _END
    ),
    "llama 3": _template(
        "{{ raise_exception('One call at a time') if m.tool_calls[1:] }}"
        + _EACH
        + _OBJECT.replace('"arguments"', '"parameters"')
        + "}"
        + _END
    ),
    "mistral": _template(
        "[CALLS] [" + _EACH + _OBJECT + ', "id": "{{ call.id }}"}{{ ", " if not loop.last }}' + _END + "]",
        check="{{ raise_exception('Ids have 9 characters') if m.tool_call_id and m.tool_call_id | length != 9 }}"
        "{% for call in m.tool_calls %}{{ raise_exception('Bad id') if call.id | length != 9 }}{% endfor %}",
    ),
    "mistral 3": _template(_EACH + "[CALLS]{{ f.name }}[ID]{{ call.id }}[ARGS]{{ f.arguments | tojson }}" + _END),
    "text arguments": _template(_EACH + "{{ '<run ' + f.name + '>' + f.arguments + '</run>' }}" + _END),
    "no tools": _template("").removeprefix(_TOOLS),
}

_THOUGHT = "{% if m.reasoning_content %}<ponder>{{ m.reasoning_content }}</ponder>{% endif %}"
_PAIRS, _COMMA = "{% for key, value in f.arguments.items() %}", "{{ ', ' if not loop.last }}"
_BARE = "{{ value if value is string else value | tojson }}"
_OWN = (
    "{% macro own(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, item in v | dictsort %}{{ k }}:{{ own(item) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is iterable %}[{% for item in v %}{{ own(item) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def _python(value, mark="[CALLS]"):
    call = "{{ f.name }}(" + _PAIRS + "{{ key }}=" + value + _COMMA + _END + ")"
    return _template(mark + "[" + _EACH + call + _COMMA + _END + "]", _THOUGHT)


NOTATIONS = {
    "python": _python("{{ value | tojson }}"),
    "python's repr, unmarked": _python("{{ '%r' | format(value) if value is string else value }}", mark=""),
    "python without escapes": _python('{{ "\'" + value + "\'" if value is string else value }}'),
    "own notation": _OWN + _template(_EACH + "<call>use:{{ f.name }}{{ own(f.arguments) }}</call>" + _END, _THOUGHT),
    "typed tags": _template(
        _EACH + '<use name="{{ f.name }}">\n' + _PAIRS + '<arg key="{{ key }}" text="{{ value is string }}">'
        f"{_BARE}</arg>\n{_END}</use>{_END}",
        _THOUGHT,
    ),
    "keys as tags": _template(
        _EACH + "<call>{{ f.name }}\n" + _PAIRS + "<{{ key }}>" + _BARE + "</{{ key }}>" + _END + "</call>" + _END,
        _THOUGHT,
    ),
    "numbered": _template(
        "[CALLS]" + _EACH + "<call>tools.{{ f.name }}:{{ loop.index0 }}[ARGS]{{ f.arguments | tojson }}</call>" + _END,
        _THOUGHT,
    ),
    "ids for names": _template(_EACH + "<call>{{ call.id }}[ARGS]{{ f.arguments | tojson }}</call>" + _END, _THOUGHT),
    "name as key": _template(
        "[CALLS][" + _EACH + '{"{{ f.name }}": {{ f.arguments | tojson }}}' + _COMMA + _END + "]", _THOUGHT
    ),
    "type before the key": _template(
        _EACH + "<use {{ f.name }}>" + _PAIRS + "<{{ 'text' if value is string else 'json' }} {{ key }}>"
        f"{_BARE}</arg>{_END}</use>{_END}",
        _THOUGHT,
    ),
    "JSON in tags": _template(
        _EACH + "<use {{ f.name }}>" + _PAIRS + "<arg {{ key }}>{{ value | tojson }}</arg>" + _END + "</use>" + _END,
        _THOUGHT,
    ),
    "a message for each call": _TOOLS + "{% for m in messages %}{% if m.role != 'assistant' %}"
    "<|turn|>{{ m.role }}<|body|>{{ m.content }}<|over|>{% else %}"
    "{% if m.reasoning_content %}<|turn|>assistant to=me<|body|>{{ m.reasoning_content }}<|over|>{% endif %}"
    "{% if m.content %}<|turn|>assistant to=you<|body|>{{ m.content }}<|over|>{% endif %}"
    + _EACH
    + "<|turn|>assistant to={{ f.name }}<|body|>{{ f.arguments | tojson }}<|over|>{% endfor %}<|end|>"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|turn|>assistant{% endif %}",
    "tools not listed": _template(_TAGGED, _THOUGHT).removeprefix(_TOOLS),
    "messages with headers": _TOOLS + "{% for m in messages %}{% if m.role != 'assistant' %}"
    "<|turn|>{{ m.role }}<|body|>{{ m.content }}<|over|>{% else %}"
    "{% if m.thinking %}<|turn|>assistant<|lane|>notes<|body|>{{ m.thinking }}<|over|>{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    "<|turn|>assistant for=tools.{{ f.name }}<|lane|>work json<|body|>{{ f.arguments | tojson }}<|python|>{% else %}"
    "<|turn|>assistant<|lane|>reply<|body|>{{ m.content }}{{ '<|end|>' if loop.last else '<|over|>' }}{% endif %}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|turn|>assistant{% endif %}",
}
"""More ways of writing calls, each with thinking."""

_core = tokenizers.Tokenizer.from_str(ByteTokenizer().tokenizer_json())
_core.add_special_tokens(["<|end|>", "<|turn|>", "<|over|>", "[CALLS]", "[ID]", "[ARGS]", "<|python|>"])
_core.add_tokens(["<call>", "</call>"])
_core.add_special_tokens(["<|q|>", "<|lane|>", "<|body|>"])
SPEC = {"kind": "tokenizers", "json": _core.to_str()}
TOKENIZER = load_tokenizer(SPEC)
END, TURN, OVER = 256, 257, 258


def chat_session(scorer, style, **facts):
    """Its file lists an end token, but not the one that ends a turn."""
    standard = {"tokenizer": SPEC, "vocab_size": TOKENIZER.size, "eos_ids": [END], "context_length": 8192}
    return toy_session(
        scorer, chat_template=STYLES.get(style, style), **standard | {"defaults": {"speculate": False}} | facts
    )


class Script:
    """Answers any prompt with `answer`, then ends its turn. For one sequence at a time."""

    def __init__(self, answer=""):
        self.prompt_ids = []
        self.say(answer)

    def say(self, answer):
        self._answer = [*TOKENIZER.encode(answer), OVER]

    @property
    def prompt(self):
        return TOKENIZER.decode(self.prompt_ids)

    def __call__(self, tokens):
        written = len(tokens) - len(self.prompt_ids)
        if not 0 < written < len(self._answer) or tokens != self.prompt_ids + self._answer[:written]:
            self.prompt_ids, written = list(tokens), 0
        logits = np.zeros(TOKENIZER.size, np.float32)
        logits[self._answer[written]] = 100
        return logits


def babbling(tokens):
    """Noise that leans towards ending whatever it has begun."""
    logits = np.random.default_rng(len(tokens)).standard_normal(TOKENIZER.size).astype(np.float32)
    logits[list(b'"}]')] += 4
    logits[OVER] += 8
    closing = b"\n</p>"
    logits[closing[max(n for n in range(len(closing)) if tokens[len(tokens) - n :] == list(closing[:n]))]] += 8
    return logits
