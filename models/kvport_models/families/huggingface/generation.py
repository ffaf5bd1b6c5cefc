"""Translates a transformers generation config into the sampling defaults of a file."""

import reprlib
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from kvport_common.errors import KvportError
from kvport_models.checkpoints.formats import read_settings

_LIBRARY_TOP_K = 50  # What transformers samples with where a generation config is silent.
_APPLIED = (
    *("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
    *("suppress_tokens", "bad_words_ids", "min_new_tokens", "no_repeat_ngram_size"),
)
_GREEDY_AT_ZERO = ("temperature", "top_p")  # Zero switches each of the others off.
_ELSEWHERE = ("do_sample", "bos_token_id", "eos_token_id", "stop_strings")
_NO_EFFECT = ("_", "transformers_version", "pad_token_id", "use_cache", "cache_", "output_", "return_dict", "compile_")
_OFF_AT_ONE = (
    *("num_beams", "num_beam_groups", "num_return_sequences", "length_penalty", "typical_p", "guidance_scale"),
    "encoder_repetition_penalty",
)


def read_generation_config(folder: Path) -> dict[str, Any]:
    """Read the generation settings that a folder states, without the library's own defaults."""
    from transformers import GenerationConfig

    if (folder / "generation_config.json").exists():
        return read_settings(folder / "generation_config.json")
    known = vars(GenerationConfig())
    return {name: value for name, value in read_settings(folder / "config.json").items() if name in known}


def token_ids(name: str, value: Any) -> list[int]:
    """Return the ids of a setting that holds none, one or several. "2" and 2.0 are the id 2."""
    values = [] if value is None else value if isinstance(value, list | tuple) else [value]
    return [_typed(name, one, int) for one in values]


def sampling_defaults(generation: dict[str, Any], eos_ids: list[int]) -> dict[str, Any]:
    """Translate a generation config into the sampling defaults of a file."""
    stated = {"top_k": _LIBRARY_TOP_K} | {n: generation[n] for n in _APPLIED if generation.get(n) is not None}
    stated["top_k"] = max(_typed("top_k", stated["top_k"], int), 0)  # vLLM writes -1 for no limit.
    stated["stop"] = generation.get("stop_strings")
    if isinstance(words := stated.get("bad_words_ids"), list):  # transformers never bans an end token by itself.
        stated["bad_words_ids"] = [word for word in words if word not in ([end] for end in eos_ids)]
    defaults = {name: value for name, value in stated.items() if value or name in _GREEDY_AT_ZERO}
    if _typed("do_sample", generation.get("do_sample"), bool | None) is False:
        defaults["temperature"] = 0.0
    return {**defaults, "overflow": "stop"}


def unapplied(generation: dict[str, Any]) -> list[str]:
    """Return a note that names the settings which would change transformers' output, and do not change the file's."""
    names = [
        f"{name}={str(value)[:40]}"
        for name, value in generation.items()
        if name not in (*_APPLIED, *_ELSEWHERE) and not name.startswith(_NO_EFFECT)
        if (value or (name.endswith("_token_id") and value is not None)) and not (value == 1 and name in _OFF_AT_ONE)
    ]
    return [f"These settings of the generation config are not applied: {', '.join(names)}."] if names else []


def _typed(name: str, value: Any, kind: Any) -> Any:
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        raise KvportError(
            f"The model's generation settings give {name} as {reprlib.repr(value)}. {error.errors()[0]['msg']}. "
            "Correct it in generation_config.json or config.json."
        ) from None
