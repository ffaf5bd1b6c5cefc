"""A transformers generation config, as the sampling defaults of a file."""

from typing import Any

_LIBRARY_TOP_K = 50  # What transformers samples with where a generation config is silent.
_APPLIED = (
    *("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
    *("suppress_tokens", "bad_words_ids", "min_new_tokens", "no_repeat_ngram_size"),
)
_ELSEWHERE = ("do_sample", "bos_token_id", "eos_token_id")
_NO_EFFECT = ("_", "transformers_version", "pad_token_id", "use_cache", "cache_", "output_", "return_dict", "compile_")
_OFF_AT_ONE = (
    *("num_beams", "num_beam_groups", "num_return_sequences", "length_penalty", "typical_p", "guidance_scale"),
    "encoder_repetition_penalty",
)


def sampling_defaults(generation: dict[str, Any], eos_ids: list[int]) -> dict[str, Any]:
    stated = {"top_k": _LIBRARY_TOP_K} | {n: generation[n] for n in _APPLIED if generation.get(n) is not None}
    if isinstance(words := stated.get("bad_words_ids"), list):  # transformers never bans an end token by itself.
        stated["bad_words_ids"] = [word for word in words if word not in ([end] for end in eos_ids)]
    defaults = {name: value for name, value in stated.items() if value}
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return {**defaults, "overflow": "stop"}


def unapplied(generation: dict[str, Any]) -> list[str]:
    """A note that names the settings which would change transformers' output and do not change the file's."""
    names = [
        f"{name}={str(value)[:40]}"
        for name, value in generation.items()
        if name not in (*_APPLIED, *_ELSEWHERE) and not name.startswith(_NO_EFFECT)
        if (value or (name.endswith("_token_id") and value is not None)) and not (value == 1 and name in _OFF_AT_ONE)
    ]
    return [f"These settings of the generation config are not applied: {', '.join(names)}."] if names else []
