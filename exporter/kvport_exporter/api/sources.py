"""Gives `kvport inspect` and `kvport edit` what they need of the loader."""

from typing import Any

from kvport.format.manifest import Manifest
from kvport_exporter.api.isolating import isolated_if_needed
from kvport_exporter.options import split_options
from kvport_models import LoadOptions, describe, read_tokenizer
from kvport_models.tokenizers.choosing import NO_TOKENIZER, compare_sizes


def tokenizer_changes(source: str, manifest: Manifest) -> dict[str, Any]:
    """Return the fields of a file's manifest that `kvport edit --tokenizer SOURCE` replaces."""
    new = isolated_if_needed(None, LoadOptions(tokenizer=source), lambda _: read_tokenizer(source))
    notes = compare_sizes(new, manifest.vocab_size, exact=False)
    start_ids, eos_ids = ([n for n in ids if n < manifest.vocab_size] for ids in (new.start_ids, new.eos_ids))
    return {
        "tokenizer": new.spec,
        "start_ids": start_ids or manifest.start_ids,
        "eos_ids": eos_ids or manifest.eos_ids,
        "chat_template": new.chat_template or manifest.chat_template,
        "special_tokens": new.special_tokens or manifest.special_tokens,
        "notes": [note for note in manifest.notes if note != NO_TOKENIZER] + notes,
        "evidence": [*manifest.evidence, f"`kvport edit` has since replaced the tokenizer with {new.origin}."],
    }


def describe_source(source: str, loading: dict[str, Any]) -> dict[str, Any]:
    """Describe a checkpoint as a record of plain JSON values, without building its model."""
    return describe(source, split_options(loading)[0])
