"""The settings that change logits, judged by transformers' processors."""

import numpy as np
import pytest
import torch
import transformers as hf

from kvport import KvportError
from toy import chaotic, plain_greedy, reciting

PROMPT = list(b"abcab")
FREE = plain_greedy(chaotic, PROMPT, 60)
END = FREE[3]
WORDS = [[FREE[0]], [END], *([first, second] for first in b"abcdefgh" for second in b"ijklmnopq"), list(b"abz")]


@pytest.mark.parametrize(
    ("settings", "judge"),
    [
        ({"suppress_tokens": [*FREE[:4], 300]}, hf.SuppressTokensLogitsProcessor(FREE[:4])),
        ({"bad_words_ids": WORDS}, hf.NoBadWordsLogitsProcessor(WORDS, END)),
        ({"min_new_tokens": 9}, hf.MinNewTokensLengthLogitsProcessor(len(PROMPT), 9, END)),
        ({"no_repeat_ngram_size": 1}, hf.NoRepeatNGramLogitsProcessor(1)),
        ({"no_repeat_ngram_size": 2, "ignore_eos": True}, hf.NoRepeatNGramLogitsProcessor(2)),
        ({"logit_bias": {"65": 14, END: -100}}, hf.SequenceBiasLogitsProcessor([[[65], 14.0], [[END], -100.0]])),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_greedy_tokens_are_transformers(toy, settings, judge):
    tokens = list(PROMPT)
    for _ in range(60):
        token = int(judge(torch.tensor([tokens]), torch.tensor(chaotic(tokens))[None]).argmax())
        if token == END and not settings.get("ignore_eos"):
            break
        tokens.append(token)
    model = toy(eos_ids=[END], defaults=settings)
    assert model.generate(PROMPT, temperature=0, max_new_tokens=60).token_ids == tokens[len(PROMPT) :]


def test_stop_token_ids_end_the_text_also_with_ignore_eos(toy):
    result = toy(reciting("ab.cd!e"), eos_ids=[ord(".")]).generate("x", stop_token_ids=[ord("!")], ignore_eos=True)
    assert (result.text, result.finish_reason) == ("ab.cd", "stop")


def test_settings_that_ban_every_token(toy):
    with pytest.raises(KvportError, match="leave no token"):
        toy().generate("a", suppress_tokens=np.arange(256).tolist())
