"""Judges a setting by its name: whether it can change a model's logits, and which other names mean the same."""

import re
from collections.abc import Collection
from typing import Any

CONTEXT_NAMES = (
    *("block_size", "max_seq_len", "max_seqlen", "max_seq_length", "max_sequence_length", "max_position_embeddings"),
    *("context_length", "context_size", "context_window", "context_len", "ctx_len", "n_ctx", "n_positions"),
    *("max_positions", "sequence_length", "sequence_len", "seq_length", "seq_len", "max_len", "max_length"),
)


def _any_word(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?:^|_)(?:{'|'.join(words.split())})(?:_|$)")


_HARMLESS = _any_word(
    r"""\w*dropout[a-z]? [pw]drop drop_?(path|prob|rate|p) drop$ stochastic_depth seed
    batch_?size batches bsz? checkpointing recompute remat flash\d? sdpa fused implementation compiled? triton
    devices? cuda gpus? cpu mps dtype precision amp autocast [bt]?fp?(16|32) loss(es)? aux smoothing balanc\w+
    ignore_index use_cache kv_cache return verbose debug dirs? directory paths? files? filename folder
    vocab(ulary)? ntokens? tokeni[sz]er tied? tying (pad|bos|eos|unk|sep|mask)_(token_)?(id|idx|index) padding_idx
    architectures"""
)
"""These change no logit in eval mode even where the model reads them, or the tensors show what they were."""
_TRAINING = _any_word(
    r"""lrs? learning_rate batch epochs? opt optim\w* adamw? muon sgd sched\w* warm_?(up|down) cooldown anneal\w*
    weight_decay wd wdecay momentum beta_?[12] betas grads? gradients? accum\w* ema swa patience early_stop\w*
    (max|total|num|n|start|current|global)_(iters?|iterations|steps?|updates) ddp fsdp zero_stage deepspeed distributed
    dist backend world_size local_rank ^rank$ nodes? port (num_)?workers? threads pin_memory prefetch shuffle
    wandb tensorboard mlflow comet logs?$ ^log logg\w+ print eval\w* val valid\w* test train\w* finetun\w* pretrain\w*
    save ckpt checkpoints? resume restore load overwrite profil\w+ dry_run dataset corpus ^data$ bptt
    run project experiment exp job tags? notes? comment prompt samples? sampling generat\w+ new_tokens top_p
    perplexity ppl bpc bpb acc accuracy best elapsed timestamp date flops mfu init initiali[sz]\w+ version"""
)
"""These are a trainer's, unless the forward pass reads them, as differential attention reads `lambda_init`."""
_VAGUE = _any_word(
    r"""steps? iters? iterations? interval every freq(uency)? decay clip(ping)? eps(ilon)? gamma temp(erature)? top_?k
    name id ^model$ ^model_type$ ^mode$ ^config$ ^command$ ^out(put)?$ ^input$ ^start$ data split tokens time hours
    minutes seconds params parameters penalty stride"""
)
"""Most often a trainer's or a sampler's, but a model may have a setting of such a name too."""
_OF_A_MODEL = _any_word(
    r"""heads? layers? attn attention softmax qkv? rope rotary pos position\w* norm ln rms act activation window
    moe experts? router loops? recur\w+ ponder logits? emb\w*"""
)
_SYNONYMS = {
    "heads": r"(n|num|nb)?_?((attn|attention|q|query)_)?heads?(_(num|count))?",
    "kv_heads": r"(n|num)?_?((kv|key_value)_heads?|kv_groups?|query_groups|local_heads)",
    "layers": r"(n|num|nb)_?(hidden_)?(layers?|blocks)|layers|depth",
    "width": r"n_embe?d|d_model|dim|(embed|embedding|emb|model)_(dim|size)",
    "rope_base": r"(rope|rotary)(_emb)?_(theta|base|freq_base)",
    "norm_epsilon": r"(rms_?|layer_?)?norm_eps(ilon)?|(ln|rms)_eps",
    "window": r"(sliding|attn|attention|local)_window(_size)?|window(_size)?",
    "active_experts": r"(n|num)_(experts_per_tok(en)?|activ(e|ated)_experts)|experts_per_token|(moe|router)_top_?k",
    "activation": r"(hidden_|mlp_|ffn_)?act(ivation)?(_(fn|func|function|type|name))?",
    "logit_cap": r"(final_)?logits?_(soft_?)?cap(ping)?",
    "context": "|".join(CONTEXT_NAMES),
}
_DENIALS = ("no", "disable", "without")
_FILLERS = "use with enable is type kind variant style method mode emb embed embedding embeddings enc encoding".split()
_SHORT_FORMS = {"rotary": "rope", "position": "pos", "positional": "pos", "attention": "attn", "normalization": "norm"}


def words(name: str) -> str:
    """Return the name in lower case, with an underscore between its words."""
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name[:200])).strip("_").lower()


def canonical_name(name: str) -> str:
    """Return a key that the usual names of one setting share, as `n_head` and `num_attention_heads` do."""
    plain = words(name)
    usual = next((key for key, pattern in _SYNONYMS.items() if re.fullmatch(pattern, plain)), None)
    if switch := re.fullmatch(r"(?:use|with|enable)_(.+)", plain):
        return plain if switch[1] in _SYNONYMS else switch[1].replace("_", "")  # `use_window` is not its size.
    count = re.fullmatch(r"(?:n|num)_(.+?)s?", plain)
    return usual or (f"{count[1]}_count" if count else plain.replace("_", ""))


def subject(name: str) -> tuple[str, bool]:
    """Return what a switch is about, and whether its name negates it: ("rope", True) for `no_rotary_emb`."""
    parts = words(name).split("_")
    kept = (_SHORT_FORMS.get(part, part) for part in parts if part not in (*_DENIALS, *_FILLERS))
    return "".join(kept), parts[0] in _DENIALS


def affects_logits(name: str, *, is_read: bool = False, in_model_section: bool = False) -> bool:
    """Return whether a setting may change the logits. One whose name says nothing is assumed to.

    `is_read` says that the forward pass reads it, and `in_model_section` that it was stored with the model's settings.
    """
    plain = words(name)
    if _HARMLESS.search(plain) or canonical_name(name) == "context":
        return False
    if is_read:
        return True
    if _TRAINING.search(plain):
        return False
    return in_model_section or not _VAGUE.search(plain) or bool(_OF_A_MODEL.search(plain))


def is_on(value: Any) -> bool:
    """Return whether a setting's value is other than None, false, zero or empty."""
    return not isinstance(value, int | float | str | list | tuple | dict | None) or bool(value)


def synonym(name: str, others: Collection[str]) -> str | None:
    """Return `name` if it is among `others`, or else the only one of them that means the same."""
    alike = [name] if name in others else [other for other in others if canonical_name(other) == canonical_name(name)]
    return alike[0] if len(alike) == 1 else None
