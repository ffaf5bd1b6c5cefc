"""Chat templates render as in transformers, and within limits."""

from pathlib import Path

import pytest

from kvport import KvportError
from kvport.format.manifest import Findings, Manifest
from kvport.text.chat.template import ChatTemplate
from kvport.text.tokenizers import load_tokenizer
from kvport_models.tokenizers import resolve

BASE = Path(__file__).parents[2] / "data" / "checkpoints" / "rtn-int8" / "base"
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " {{ 7 * 7 }} {% raw %} <é> & [bold] "},
    {"role": "assistant", "content": "$x$\nyes"},
    {"role": "user", "content": "Why?"},
]
MANY_FEATURES = """{{ bos_token }}
{% macro line(role, text) %}
    <{{ role | upper }}>{{ text | trim | replace('\\n', ' ') }}
{% endmacro %}
{% set seen = namespace(count=0, text='') %}
{% for message in messages[1:] if message.content %}
    {% if loop.index > 3 %}{% break %}{% endif %}
    {% set seen.count = seen.count + 1 %}
    {% set seen.text = seen.text ~ message['role'][0] * 2 %}
    {% if message.role == 'assistant' %}
        {% generation %}{{ message.content.split('\\n')[-1] + eos_token }}{% endgeneration %}
    {% else %}
        {{ line(message.role, message.content) }}{{ loop.length % 2 }}{{ '!' if loop.last }}
    {% endif %}
{% endfor %}
{{ messages | selectattr('role', 'equalto', 'user') | list | tojson(indent=1) }}
{{ messages | map(attribute='role') | join(', ') }} {{ '%s/%d' % (seen.text, seen.count) }} {{ tools is none }}
{% if add_generation_prompt %}<ASSISTANT>{% endif %}"""


def render_chat(info, messages, asking=True):
    return ChatTemplate.of(info).render(messages, asking)


def manifest(template, special_tokens=None):
    return Manifest(
        source="",
        family="",
        parameters=0,
        context_length=8,
        vocab_size=8,
        cache="none",
        findings=Findings(causal=True, length_independent=True, row_independent=True),
        tokenizer={"kind": "bytes"},
        chat_template=template,
        special_tokens=special_tokens or {},
    )


@pytest.mark.parametrize("asking", [True, False])
def test_a_template_of_many_features(asking):
    from transformers import AutoTokenizer

    original = AutoTokenizer.from_pretrained(BASE)
    original.chat_template = MANY_FEATURES
    vocabulary = resolve(original)
    text = render_chat(manifest(vocabulary.chat_template, vocabulary.special_tokens), MESSAGES, asking)
    assert text == original.apply_chat_template(MESSAGES, add_generation_prompt=asking, tokenize=False)
    assert "{{ 7 * 7 }}" in text


@pytest.mark.hub
@pytest.mark.parametrize("messages", [MESSAGES, MESSAGES[1:2]])
def test_smollm2_gives_transformers_ids(messages):
    from transformers import AutoTokenizer

    original = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    vocabulary = resolve(original)
    text = render_chat(manifest(vocabulary.chat_template, vocabulary.special_tokens), messages)
    ids = load_tokenizer(vocabulary.spec).encode(text, add_special_tokens=False)
    assert ids == original.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("{% if %}", "Expected an expression"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "limit of 1,000,000"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 'a' * 10**9 }}", "limit"),
        ("{{ 9 ** (9 ** 9) }}", "4096 bits"),
        ("{{ 'a' | center(1000000000) }}", "limit"),
        ("{{ 'a'.ljust(1000000000) }}", "limit"),
        ("{{ [1] | tojson(indent=1000000000) }}", "limit"),
        ("{{ [1] | batch(1000000000, 0) | list }}", "limit"),
        ("{{ '%*d' % (10**15, 1) }}", "limit"),
        ("{{ '%1000000000000000d' | format(1) }}", "limit"),
        ("{{ '{:>{}}'.format(1, 10**15) }}", "limit"),
        ("{{ '{:>1000000000000000}'.format(1) }}", "limit"),
        ("{% set a = 'a' * 30000 %}{{ a | replace('a', a) }}", "limit"),
        ("{% set a = 'a' * 30000 %}{{ a.join(a) }}", "limit"),
        ("{% set n = namespace(a='a') %}{% for _ in range(30) %}{% set n.a = n.a ~ n.a %}{% endfor %}", "limit"),
        ("{% for _ in range(999) %}{{ 'a' * 99999 }}{% endfor %}", "limit"),
        pytest.param("a" * 300_000, "limit", id="long source"),
    ],
)
def test_refusals(template, message):
    with pytest.raises(KvportError, match=message):
        render_chat(manifest(template), MESSAGES)


@pytest.mark.parametrize(
    "expression",
    ["n | tojson", "n | string", "'%d' | format(n)", "'{}'.format(n)", "'%s' % n", "show(n)", "namespace(v=n).v"],
)
def test_a_large_number_is_data_and_no_width(expression):
    source = "{% macro show(v) %}{{ v }}{% endmacro %}{{ " + expression + " }}"
    assert ChatTemplate(source).render(MESSAGES, False, {"n": 1767225600}) == "1767225600"


def test_a_switch_may_have_any_name():
    assert ChatTemplate("{{ level }}").sample(MESSAGES, True, **{"self": 1, "level": 2}) == "2"
