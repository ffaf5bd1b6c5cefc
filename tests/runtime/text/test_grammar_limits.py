"""No constraint and no answer kills, hangs or swells the process. Each test runs in a child with little of either."""

import json
import random
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from kvport import KvportError, Settings
from kvport.text.constraints.grammar import grammar_of
from kvport.text.constraints.matcher import GrammarConstraint
from kvport.text.tokenizers.utf8 import ByteTokenizer

TOKENIZER = ByteTokenizer()
CPU_SECONDS, MEMORY_MIB = 60, 400


def follow(**constraint):
    processor = GrammarConstraint(TOKENIZER, grammar_of(Settings.resolve({}, **constraint)), [0], 256)
    noise = np.random.default_rng(0)
    for _ in range(12):
        if not processor.finished:
            processor.mask(logits := noise.normal(size=256))
            processor.accept(int(logits.argmax()))


def chain(count, body, name="r"):
    rules = [f"{name}{n}: {body.replace('@', f'{name}{n + 1}')}" for n in range(count)]
    return "\n".join([f"start: {name}0", *rules, f'{name}{count}: "a"?'])


def linked(count, link):
    definitions = {f"T{n}": link({"$ref": f"#/$defs/T{n + 1}"}) for n in range(count)}
    return {"$ref": "#/$defs/T0", "$defs": definitions | {f"T{count}": {"type": "object"}}}


def extremes():
    follow(grammar=chain(5000, '"a" @'))
    follow(json_schema=linked(2000, lambda next_type: {"type": "object", "properties": {"a": next_type}}))
    doubling = linked(40, lambda next_type: {"properties": {key: next_type | {"type": "object"} for key in "ab"}})
    for constraint, cause in (
        ({"grammar": chain(50_000, "@")}, "too deeply nested"),
        ({"grammar": f"start: %json {json.dumps(doubling)}"}, "too large"),
        ({"grammar": chain(5000, '"a" @', "R")}, "groups and repetitions"),
        ({"grammar": chain(14, "@ @", "R")}, "groups and repetitions"),
        ({"regex": "a?" * 16_000}, "groups and repetitions"),
        ({"json_schema": {"pattern": "(a|)" * 8000}}, "groups and repetitions"),
    ):
        with pytest.raises(KvportError, match=cause):
            follow(**constraint)


def random_constraints():
    draw = random.Random(0)

    def grown(leaves, forms, depth):
        if depth == 0:
            return draw.choice(leaves)
        first, *rest = draw.choice(forms).split("@")
        return first + "".join(grown(leaves, forms, draw.randrange(depth)) + part for part in rest)

    def damaged(text):
        place = draw.randrange(len(text))
        return text[:place] + draw.choice(["", "\\", '"', "/", "(", "\ud800", "%json"]) + text[place + 1 :]

    def regex():
        leaves = ["a", "", ".", r"\w", r"\pL", "[^a]", "^", r"\b", "é"]
        return grown(leaves, ["@@", "(@|@)", "(@)*", "(@)?", "(@){0,999}", "(@){99}", "(?i:@)"], 5) or "a"

    def grammar():
        def body(leaves):
            return grown(leaves, ["@ @", "(@ | @)", "(@)*", "[@]", "(@){2,99}"], 4)

        terminal = body(['"a"', '""', "/[a-z]+/", '~"b"', '("a" & /./)'])
        rules = (f"{name}: {body(['start', 'other', 'T', '<[1-9]>', '%json {}'])}" for name in ("start", "other"))
        return "\n".join([*rules, f"T: {terminal}"])

    def schema():
        leaves = ["{}", "false", "3", '{"$ref": "#"}', '{"type": "string", "format": "uuid4"}', '{"enum": [1, "a"]}']
        forms = ['{"items": @, "minItems": 99}', '{"properties": {"a": @}, "required": ["a"]}', '{"anyOf": [@, @]}']
        forms += ['{"propertyNames": @}', '{"oneOf": [@, @], "discriminator": @}', '{"type": @}', '{"$ref": @}']
        return {"properties": {"a": json.loads(grown(leaves, forms, 3))}, "required": ["a"]}

    followed = 0
    for _ in range(25):
        for constraint in (
            *({"regex": text} for text in (regex(), damaged(regex()))),
            *({"grammar": text} for text in (grammar(), damaged(grammar()))),
            {"choices": [damaged(regex()) for _ in range(3)]},
            {"json_schema": schema()},
        ):
            with suppress(KvportError):
                follow(**constraint)
                followed += 1
    assert followed > 40


def long_answers():
    from chats import NOTATIONS, STYLES
    from kvport.text.answer import AnswerForm, AnswerReader
    from kvport.text.chat.template import ChatTemplate
    from kvport.text.chat.thinking import thinking_marks
    from kvport.text.tools.learning import conventions_of

    for source in (*NOTATIONS.values(), STYLES["qwen coder"], STYLES["llama 3"]):
        template = ChatTemplate(source)
        habits = conventions_of(template)
        form = AnswerForm(thinking_marks(template), False, habits.format, {"tool_name": {}})
        opening, _, closing = habits.example.partition("value")
        for start, repeated in (
            ("", " "),
            ("<ponder>", opening),
            ("", opening),
            (opening, closing[:3]),
            (opening, " "),
        ):
            reader, piece = AnswerReader(form), repeated * (200 // len(repeated))
            for text in (start, *[piece] * 1000):
                reader.push(text, False)
            reader.push(closing, True)


@pytest.mark.skipif(sys.platform != "linux", reason="It measures memory as Linux does.")
@pytest.mark.parametrize("work", [extremes, random_constraints, long_answers])
def test_under_a_cap_on_time_and_memory(work):
    folders = [str(Path(__file__).parent), str(Path(__file__).parents[2])]
    program = (
        f"import resource, sys; sys.path += {folders!r}; import {Path(__file__).stem} as own\n"
        f"resource.setrlimit(resource.RLIMIT_CPU, ({CPU_SECONDS}, {CPU_SECONDS}))\n"
        "resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))\n"
        f"own.{work.__name__}()\n"
        "print(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    assert int(done.stdout) >> 10 < MEMORY_MIB
