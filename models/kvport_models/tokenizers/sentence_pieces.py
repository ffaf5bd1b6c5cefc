"""Rebuilds a SentencePiece model in the `tokenizers` library, so that running does not need SentencePiece."""

import re
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from kvport_common.errors import ANOTHER_TOKENIZER, KvportError, Remedy, explained
from kvport_models.results import Vocabulary
from kvport_models.tokenizers.serialized import serialized

# The enumerations of sentencepiece_model.proto.
UNIGRAM, BPE, WORD, CHAR = 1, 2, 3, 4
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

SPACE = "▁"
PRIVATE_USE = 0x100000


def from_model(data: bytes, origin: str) -> Vocabulary:
    """Read the bytes of a SentencePiece .model file."""
    model = parse(data, origin)
    control = {piece.piece: number for number, piece in enumerate(model.pieces) if piece.type == CONTROL}
    spec = {"kind": "tokenizers", "json": serialized(convert(model, origin)), "silent_ids": list(control.values())}
    start, end = model.trainer_spec.bos_piece, model.trainer_spec.eos_piece
    return Vocabulary(
        spec,
        len(model.pieces),
        origin,
        start_ids=[control[start]] if start in control else [],
        eos_ids=[control[end]] if end in control else [],
    )


def parse(data: bytes, origin: str) -> Any:
    """Return a .model file's protobuf message, once SentencePiece itself has accepted it."""
    from sentencepiece import SentencePieceProcessor
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    try:
        SentencePieceProcessor(model_proto=data)
        return ModelProto.FromString(data)
    except Exception as error:  # Its C++ status codes become several classes, and protobuf has its own.
        raise KvportError(
            f"{origin} is not a SentencePiece model. Name the tokenizer with --tokenizer.", ANOTHER_TOKENIZER
        ) from error


def convert(model: Any, origin: str) -> Tokenizer:
    """Build the equivalent tokenizer of the `tokenizers` library."""
    if model.trainer_spec.treat_whitespace_as_suffix or model.trainer_spec.model_type == WORD:
        raise KvportError(
            f"{origin} was trained with model_type=word or treat_whitespace_as_suffix, which kvport cannot reproduce. "
            "Give --tokenizer an equivalent tokenizer.json, or 'none' to work in token ids.",
            Remedy(tokenizer="none"),
        )
    with explained(f"{origin} is damaged", "Copy or download it again."):
        tokenizer = Tokenizer(_segmenter(model))
        tokenizer.normalizer = _normalizer(model)
        tokenizer.pre_tokenizer = _pre_tokenizer(model)
        tokenizer.decoder = _decoder(model)
    return tokenizer


def _pieces(model: Any, *types: int) -> list[str]:
    return [piece.piece for piece in model.pieces if piece.type in types]


def _segmenter(model: Any) -> models.Model:
    ids = {piece.piece: number for number, piece in enumerate(model.pieces)}
    unknown, kind = _pieces(model, UNKNOWN)[0], model.trainer_spec.model_type
    if kind == UNIGRAM:
        scores = [(piece.piece, piece.score) for piece in model.pieces]
        return models.Unigram(scores, ids[unknown], model.trainer_spec.byte_fallback)
    return models.BPE(
        ids,
        _merges(model) if kind == BPE else [],
        unk_token=unknown,
        fuse_unk=True,
        byte_fallback=model.trainer_spec.byte_fallback,
        ignore_merges=bool(_pieces(model, USER_DEFINED)),  # No merges lead to a user's symbol.
    )


def _merges(model: Any) -> list[tuple[str, str]]:
    """List the merges: SentencePiece joins any two neighbours that make a piece, the best-scored piece first."""
    scores = {piece.piece: piece.score for piece in model.pieces if piece.type == NORMAL}
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=scores.__getitem__, reverse=True)
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in scores and piece[cut:] in scores
    ]


def _normalizer(model: Any) -> normalizers.Normalizer:
    rules = model.normalizer_spec
    steps = _character_map(model) if rules.precompiled_charsmap else []
    if rules.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +(?= )| +\z"), ""))
    if rules.add_dummy_prefix:
        steps.append(normalizers.Prepend(" "))
    if rules.escape_whitespaces:
        steps.append(normalizers.Replace(" ", SPACE))
    return normalizers.Sequence(steps)


def _character_map(model: Any) -> list[normalizers.Normalizer]:
    """Apply the model's character map. User-defined symbols are exempt, so they pass it as private-use characters."""
    mapping = normalizers.Precompiled(model.normalizer_spec.precompiled_charsmap)
    exempt = [symbol for symbol in _pieces(model, USER_DEFINED) if mapping.normalize_str(symbol) != symbol]
    masks = [(symbol, chr(PRIVATE_USE + n)) for n, symbol in enumerate(sorted(exempt, key=len, reverse=True))]
    hide = [normalizers.Replace(symbol, mask) for symbol, mask in masks]
    return [*hide, mapping, *(normalizers.Replace(mask, symbol) for symbol, mask in masks)]


def _pre_tokenizer(model: Any) -> pre_tokenizers.PreTokenizer:
    steps = []
    if symbols := sorted(_pieces(model, USER_DEFINED), key=len, reverse=True):
        steps.append(pre_tokenizers.Split(Regex("|".join(map(re.escape, symbols))), "isolated"))
    # Text that spells <s> or <0x0A> is only text. A cut before its last character keeps it from matching that piece.
    reserved = [piece for piece in _pieces(model, CONTROL, UNKNOWN, BYTE) if len(piece) > 1]
    unigram = model.trainer_spec.model_type == UNIGRAM
    if reserved and (unigram or symbols):
        start, end = ("", "") if unigram else (r"\A", r"\z")  # BPE can match one only as a whole stretch of text.
        pattern = "|".join(f"{start}{re.escape(piece[:-1])}(?={re.escape(piece[-1])}{end})" for piece in reserved)
        steps.append(pre_tokenizers.Split(Regex(pattern), "merged_with_previous"))
    return pre_tokenizers.Sequence(steps)


def _decoder(model: Any) -> decoders.Decoder:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if model.normalizer_spec.add_dummy_prefix or model.normalizer_spec.remove_extra_whitespaces:
        steps.append(decoders.Strip(" ", left=1))
    return decoders.Sequence([*steps, decoders.Replace(_pieces(model, UNKNOWN)[0], model.trainer_spec.unk_surface)])
