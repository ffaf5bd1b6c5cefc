"""`kvport run`."""

import json
import re
from pathlib import Path

import jsonschema
import numpy as np
import pytest

import kvport
from kvport.settings import USES
from toy import chaotic, plain_greedy, reciting

CASES = Path(__file__).parents[1] / "data" / "checkpoints"
GREEDY = ("--temperature", 0)


def completions(record):
    return [sample["completion"] for sample in record["samples"]]


@pytest.mark.parametrize("case", ["nanogpt-char", "reallm-window-swiglu-spm", "cognet-char"])
def test_greedy_text_is_the_original_scripts(cli, exported, case):
    facts, expected = json.loads((CASES / case / "case.json").read_text()), np.load(CASES / case / "expected.npz")
    count = len(expected["greedy_ids"]) - len(expected["greedy_prompt"])
    result = cli.result("run", exported(case), "--prompt", facts["prompt"], "--max-new-tokens", count, *GREEDY)
    assert result.stdout == facts["greedy_text"] + "\n"
    assert "Device: " in result.stderr


def test_the_record(cli, toy):
    toy(defaults={"top_k": 7})
    record = cli.record("run", "m.onnx", "--prompt", "ab", "--prompt", "c", "--max-new-tokens", 5, *GREEDY)
    assert (record["model"], record["device"], record["precision"]) == ("m.onnx", "cpu", "fp32")
    assert set(record["settings"]) == set(kvport.Settings.model_fields)
    assert record["settings"]["top_k"] == 7
    for sample, prompt in zip(record["samples"], ["ab", "c"], strict=True):
        ids = plain_greedy(chaotic, prompt.encode(), 5)
        assert (sample["prompt"], sample["token_ids"], sample["completion"]) == (prompt, ids, bytes(ids).decode())
        assert (sample["prompt_tokens"], sample["completion_tokens"]) == (len(prompt), 5)
        assert sample["finish_reason"] == "length"
        assert sample["tokens_per_second"] == pytest.approx(5 / sample["seconds"])


def test_every_setting_has_a_flag(cli):
    text = cli.text("run", "--help")
    flags = [USES[name].flag or f"--{name.replace('_', '-')}" for name in kvport.Settings.model_fields]
    assert [flag for flag in flags if not re.search(f"^  {flag}[ ,]", text, re.MULTILINE)] == []


def test_samples_are_a_batch_and_each_can_be_repeated(cli, toy):
    model, command = toy(), ("run", "m", "--prompt", "a", "--max-new-tokens", 12)
    record = cli.record(*command, "--num-samples", 3)
    assert len(set(completions(record))) == 3
    assert [1, 1, 1] in model.passes
    assert completions(cli.record(*command, "--num-samples", 3, "--seed", record["seed"])) == completions(record)
    assert completions(cli.record(*command, "--seed", record["samples"][2]["seed"])) == completions(record)[2:]


def test_samples_print_in_order_whichever_ends_first(cli, toy):
    toy()
    command = ("run", "m", "--prompt", "A", "--prompt", "B", "--num-samples", 10, "--stop", "e", "--seed", 0)
    samples = cli.record(*command)["samples"]
    assert len({sample["completion_tokens"] for sample in samples}) > 3
    expected = [sample["prompt"] + sample["completion"] + "\n" for sample in samples]
    assert cli.text(*command) == "---------------\n".join(expected)


def test_echo_and_token_boundary(cli, toy):
    toy(reciting("é b"))
    command = ("run", "m", "--prompt", "A", "--max-new-tokens", 4)
    assert cli.text(*command) == "Aé b\n"
    assert cli.text(*command, "--no-echo") == "é b\n"
    assert cli.text(*command, "--token-boundary", "|") == "A|é| |b\n"


def test_output_files(cli, toy):
    toy()
    command = ("run", "m", "--prompt", "é", "--num-samples", 2, "--max-new-tokens", 4)
    assert cli.text(*command, "--output", "new földer/a b.txt") == Path("new földer/a b.txt").read_text("utf-8")
    assert cli.record(*command, "--output", "a.json") == json.loads(Path("a.json").read_text("utf-8"))


def test_each_run_gets_its_own_folder(cli, toy):
    toy()
    command = ("run", "m", "--prompt", "a", "--max-new-tokens", 4, "--out-dir", "runs")
    texts = [cli.text(*command, "--seed", seed) for seed in (1, 2)]
    folders = sorted(Path("runs").iterdir())
    assert [(folder / "samples.txt").read_text("utf-8") for folder in folders] == texts
    arguments = json.loads((folders[1] / "args.json").read_text("utf-8"))
    assert (arguments["prompts"], arguments["seed"], arguments["max_new_tokens"]) == (["a"], 2, 4)


def test_a_prompt_is_the_same_however_it_was_saved(cli, toy):
    toy()
    prompt, path = "[bold]$x$[/bold]\n{{ é }}\n", Path("my prömpt.txt")
    path.write_text(prompt, encoding="utf-8-sig", newline="\r\n")
    command = ("run", "m", "--max-new-tokens", 6, *GREEDY)
    expected = prompt + bytes(plain_greedy(chaotic, prompt.encode(), 6)).decode() + "\n"
    assert cli.text(*command, "--prompt", prompt) == expected
    assert cli.text(*command, "--prompt-file", path) == expected
    assert cli.text(*command, "--start", f"FILE:{path}") == expected
    assert cli.text(*command, stdin=path.read_bytes()) == expected


def test_an_empty_prompt_starts_from_the_start_token(cli, toy):
    toy(start_ids=[10])
    assert cli.record("run", "m", "--max-new-tokens", 3, *GREEDY)["samples"][0]["token_ids"] == plain_greedy(
        chaotic, [10], 3
    )


def test_the_spellings_of_the_sampling_scripts(cli, toy):
    toy()
    ours = "--prompt a --num-samples 2 --max-new-tokens 9 --top-k 3 --stop e --token-boundary | --output"
    theirs = "--start=a --num_samples=2 --max_new_tokens=9 --top_k=3 --stop_string=e --token_boundary=| --sample_file"
    others = ours.replace("--max-new-tokens", "--max-tokens").replace("--output", "--output_file")
    for name, flags in enumerate([ours, theirs, others]):
        cli.text("run", "m", "--seed", 0, *flags.split(), name)
    assert Path("0").read_bytes() == Path("1").read_bytes() == Path("2").read_bytes()
    assert "_" not in cli.text("run", "--help")


def test_chat_applies_the_template(cli, toy):
    toy(chat_template="{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>")
    text = cli.text("run", "m", "--chat", "--system", "s", "--prompt", "{{ 1 }}", "--max-new-tokens", 5, *GREEDY)
    assert text == bytes(plain_greedy(chaotic, b"<system>s<user>{{ 1 }}<assistant>", 5)).decode() + "\n"


def test_schema_output_validates_on_twenty_seeds(cli, toy):
    toy()
    schema = {"type": "array", "items": {"type": "string", "maxLength": 5}, "minItems": 1, "maxItems": 2}
    Path("schema.json").write_text(json.dumps(schema, indent=1), encoding="utf-8-sig", newline="\r\n")
    for seed in range(20):
        text = cli.text("run", "m", "--prompt", "a", "--json-schema", "schema.json", "--seed", seed)
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--temperature -1", "temperature cannot be -1.0"),
        ("--temperature nan", "temperature cannot be nan"),
        ("--top-p 2", "top_p cannot be 2.0"),
        ("--num-samples 0", "'--num-samples'"),
        ("--system s", "--system needs --chat"),
        ("--chat", "no chat template"),
        ("--prompt-file missing.txt", "Cannot read missing.txt"),
        ("--prompt-file latin.txt", "latin.txt is not UTF-8"),
        ("--json-schema broken.json", "broken.json is not valid JSON"),
        ("--provider-option fast", "not KEY=VALUE"),
        ("--output latin.txt/a.txt", "Cannot write"),
    ],
)
def test_mistakes(cli, toy, flags, message):
    toy()
    Path("latin.txt").write_bytes(b"caf\xe9 au lait")
    Path("broken.json").write_text("{")
    assert message in cli.error("run", "m", "--prompt", "a", "--max-new-tokens", 1, *flags.split())


def test_nonsense_gets_the_same_message_in_python(cli, toy):
    model = toy(tokenizer={"kind": "none"})
    for prompt, settings in [("1 256", {}), ("1", {"temperature": -1.0}), ("1", {"top_p": 2.0})]:
        with pytest.raises(kvport.KvportError) as raised:
            model.generate(prompt, **settings)
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        assert f"Error: {raised.value}\n" in cli.error("run", "m", "--prompt", prompt, *flags)


def test_a_character_outside_the_vocabulary_is_named(cli, exported):
    assert "'É'" in cli.error("run", exported("nanogpt-char"), "--prompt", "3 Élan")


def test_the_flags_that_list_tokens(cli, toy):
    toy()
    flags = "--logit-bias 65=100 --logit-bias 66=90 --logit-bias 67=80 --suppress-tokens 65 --bad-words-ids 66,66"
    assert cli.text("run", "m", "--prompt", "a", "--temperature", 0, "--max-tokens", 4, *flags.split()) == "aBCBC\n"
