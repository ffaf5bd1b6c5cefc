"""Copies an exported file with other defaults, special tokens, chat template or tokenizer."""

import filecmp
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from kvport.format.manifest import Manifest
from kvport.format.model_file import open_model_file
from kvport.format.sealing import seal
from kvport.settings import file_defaults
from kvport.text.chat.template import ChatTemplate
from kvport.text_input import read_text
from kvport_common.errors import KvportError
from kvport_common.files import link_or_copy, require_apart, require_onnx_output, written_whole


def edit_file(
    path: Path,
    out: Path,
    defaults: Mapping[str, Any] | None = None,
    bos_token_id: int | None = None,
    eos_token_id: Sequence[int] = (),
    chat_template: Path | None = None,
    new_tokenizer: Callable[[Manifest], Mapping[str, Any]] | None = None,
) -> Manifest:
    """Write the copy, with the same graph and weights, and return its manifest.

    `new_tokenizer` returns the manifest's fields that change with another tokenizer.
    """
    file = open_model_file(path)
    require_apart(out, file.path)
    require_onnx_output(out)
    old = file.manifest.model_copy(update=new_tokenizer(file.manifest)) if new_tokenizer else file.manifest
    changes: dict[str, Any] = {"defaults": file_defaults(old.defaults, defaults or {})}
    if bos_token_id is not None:
        changes["start_ids"] = _token_ids("--bos-token-id", [bos_token_id], old)
    if eos_token_id:
        changes["eos_ids"] = _token_ids("--eos-token-id", eos_token_id, old)
    if chat_template:
        changes["chat_template"] = read_text(chat_template)
        require_chat_template(changes["chat_template"], old.special_tokens)
    manifest = old.model_copy(update=changes)
    file.verify_checksum()  # Sealing would vouch for damaged weights.
    with written_whole(out) as staged:
        shutil.copyfile(file.path, staged)
        if old.external_data:
            _link_weights(file.path.with_name(old.external_data.name), staged.parent, out.parent)
        seal(staged, file.graph_end, max((t.offset + t.length for t in old.weights), default=file.graph_end), manifest)
    return manifest


def require_chat_template(template: str, special_tokens: Mapping[str, str]) -> None:
    """Refuse a template that fails on one message, or that leaves the message out."""
    text = "Which way is the sea?"
    try:
        rendered = ChatTemplate(template, tuple(special_tokens.items())).render(
            [{"role": "user", "content": text}], True
        )
    except KvportError as error:
        raise KvportError(f"--chat-template is no working Jinja template: {error.__cause__ or error}.") from error
    if text not in rendered:
        raise KvportError("--chat-template leaves out the user's message. Give a Jinja template that reads `messages`.")


def _token_ids(flag: str, ids: Sequence[int], manifest: Manifest) -> list[int]:
    if not all(0 <= number < manifest.vocab_size for number in ids):
        raise KvportError(f"{flag} must lie between 0 and {manifest.vocab_size - 1:,}, the model's last token id.")
    return list(dict.fromkeys(ids))


def _link_weights(data: Path, staging: Path, destination: Path) -> None:
    """Put a large model's weights file beside the copy. The graph refers to it by name, so it keeps its name."""
    there = destination / data.name
    if there.exists() and not (there.samefile(data) or filecmp.cmp(there, data, shallow=False)):
        raise KvportError(f"{there} holds another model's weights, which would be lost. Write to another folder.")
    link_or_copy(data, staging / data.name)
