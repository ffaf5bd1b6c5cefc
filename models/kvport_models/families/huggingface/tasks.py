"""Tells a text generator from the other models that share its layers: classifiers, embedders and encoders."""

import json
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from kvport_common.errors import KvportError, explained

_TAKEN = "kvport exports decoder-only (causal) language models, such as GPT-2 and Llama."
_GENERATES = re.compile("CausalLM|LMHead|DoubleHeads|ConditionalGeneration")
_CLASSIFIER = "a classifier or a reward model"
_EMBEDDER = "an embedding model"
_HEADLESS = "a decoder with no language-model head, such as an embedding model"
_CLASS_NAMES = {
    "SequenceClassification|Reward": _CLASSIFIER,
    "TokenClassification": "a token classifier",
    "QuestionAnswering": "an extractive question-answering model",
    "MultipleChoice": "a multiple-choice classifier",
}
_PEFT_TASKS = {
    "SEQ_CLS": _CLASSIFIER,
    "TOKEN_CLS": _CLASS_NAMES["TokenClassification"],
    "QUESTION_ANS": _CLASS_NAMES["QuestionAnswering"],
    "FEATURE_EXTRACTION": _EMBEDDER,
    "SEQ_2_SEQ_LM": "an encoder-decoder model",
}
_OTHER_HEADS = re.compile(r"(base_model\.model\.)?(score|classifier|qa_outputs)\.")


def require_decoder(config: Any, name: str) -> None:
    """Refuse a transformers config of an encoder or an encoder-decoder."""
    from transformers import MODEL_FOR_MASKED_LM_MAPPING

    if getattr(config, "is_encoder_decoder", False):
        raise KvportError(f"{name} is an encoder-decoder model ({config.model_type}). {_TAKEN}")
    decodes = any(re.search("CausalLM|LMHead", kind) for kind in config.architectures or ())
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING and not (decodes or getattr(config, "is_decoder", False)):
        raise KvportError(
            f"{name} is an encoder ({config.model_type}), which does not predict the next token. {_TAKEN}"
        )


def require_saved_as_generator(model: Any, weights: Collection[str], folder: Path, name: str) -> None:
    """Refuse a folder that was saved from a model with another task, though its weights might fill `model`.

    A tied head would otherwise turn any such folder into a text generator.
    """
    classes = [str(kind) for kind in model.config.architectures or ()]
    sign, kind = ", ".join(classes), None
    if _pools(folder / "modules.json"):
        sign, kind = "its modules.json pools the hidden states", _EMBEDDER
    elif classes and not any(map(_GENERATES.search, classes)):
        has_head = any(key.startswith((f"{model.base_model_prefix}.", "lm_head.")) for key in weights)
        kind = _task_of(classes) or (None if has_head else _HEADLESS)
    if kind:
        flag = f"--set 'architectures={json.dumps([type(model).__name__])}'"
        raise KvportError(f"{name} is {kind} ({sign}). {_TAKEN} If it was trained to write text too, say so: {flag}")


def require_generating_class(module: object) -> None:
    """Refuse an object whose class is one of transformers' models for another task."""
    kind = type(module)
    if task := _library_task(kind.__module__, kind.__name__):
        raise KvportError(f"This {kind.__name__} is {task}. {_TAKEN}")


def require_generating_adapter(config: dict[str, Any], name: object) -> None:
    """Refuse a peft config that names another task, or the class of a model for one."""
    trained_on = config.get("auto_mapping") if isinstance(config.get("auto_mapping"), dict) else {}
    library, kind = (str((trained_on or {}).get(key)) for key in ("parent_library", "base_model_class"))
    task = str(config.get("task_type"))
    if found := _PEFT_TASKS.get(task) or _library_task(library, kind):
        raise KvportError(f"{name} is the adapter of {found} ({task if task in _PEFT_TASKS else kind}). {_TAKEN}")


def require_no_other_head(unused: Iterable[str]) -> None:
    """Refuse weights whose unused tensors are the head of a classifier."""
    if head := next(filter(_OTHER_HEADS.match, unused), None):
        raise KvportError(f"These are the weights of {_CLASSIFIER}: {head} is its head. {_TAKEN}")


def _task_of(classes: Iterable[str]) -> str | None:
    return next((task for kind in classes for mark, task in _CLASS_NAMES.items() if re.search(mark, kind)), None)


def _library_task(module: str, kind: str) -> str | None:
    if not module.startswith("transformers.") or _GENERATES.search(kind):
        return None
    return _task_of([kind]) or (_HEADLESS if kind.endswith("Model") else None)


def _pools(modules: Path) -> bool:
    """Return whether sentence-transformers' list of modules exists, and has one that pools."""
    if not modules.is_file():
        return False
    with explained(f"{modules} is not valid JSON", "Correct it, and save it as UTF-8."):
        return any("Pooling" in str(entry) for entry in json.loads(modules.read_bytes()))
