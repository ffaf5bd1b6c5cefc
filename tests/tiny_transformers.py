"""Small random models of any transformers type."""

import torch
import transformers

VOCABULARY, CONTEXT = 96, 48

_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    CONTEXT: "max_position_embeddings n_positions max_seq_len max_target_positions context_length",
    64: "hidden_size n_embd d_model word_embed_proj_dim embedding_size attention_hidden_size",
    40: "intermediate_size ffn_dim n_inner dff decoder_ffn_dim ffn_hidden_size intermediate_size_mlp "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size",
    16: "head_dim kv_channels qk_nope_head_dim v_head_dim q_lora_rank kv_lora_rank",
    8: "rotary_dim qk_rope_head_dim",
    7: "sliding_window window_size attention_chunk_size",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads num_experts "
    "num_local_experts n_routed_experts moe_num_experts",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers num_key_value_heads num_experts_per_tok moe_k",
    1: "n_group topk_group first_k_dense_replace pad_token_id bos_token_id eos_token_id",
}
_LATENT = {"num_key_value_heads": 4, "head_dim": 8}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_n_groups": 2, "mamba_d_state": 8}
_DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
STATEFUL = {
    "mamba": {},
    "mamba2": {"num_heads": 8, "n_groups": 2, "state_size": 8},
    "falcon_mamba": {},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_dt_rank": 4},
    "bamba": {**_MAMBA2, "attn_layer_indices": [1]},
    "zamba2": {
        **{"layers_block_type": ["linear_attention", "hybrid"], "mamba_d_state": 8},
        **{"num_key_value_heads": 4, "attention_hidden_size": 128},
    },
    "falcon_h1": {**_MAMBA2, "mamba_d_ssm": 128},
    "nemotron_h": {
        **{"mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 8},
        **{"moe_shared_expert_intermediate_size": 40, "sliding_window": None},
    },
    "granitemoehybrid": {**_MAMBA2, **_HYBRID},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "qwen3_next": {**_DELTA, **_HYBRID},
    "qwen3_5_text": {**_DELTA, **_HYBRID},
    "qwen3_5_moe_text": {**_DELTA, **_HYBRID},
    "olmo_hybrid": {**_DELTA, **_HYBRID, "linear_num_key_heads": 4},
    "kimi_linear": {
        **{"linear_head_dim": 16, "linear_num_heads": 4, "num_experts_per_token": 2, "q_lora_rank": None},
        **{"mlp_layer_types": ["dense", "sparse"], **_LATENT, **_HYBRID},
    },
    "recurrent_gemma": {"lru_width": 64, "block_types": ["recurrent", "attention"], "attention_window_size": 7},
    "rwkv": {},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 2},
    "jetmoe": {},
}
"""Types that mix positions without attention, or route inside it, with the settings that keep each small."""
_SPECIAL = {
    **STATEFUL,
    "deepseek_v2": {**_LATENT, "num_experts_per_tok": 2},
    "deepseek_v3": _LATENT,
    "minicpm3": _LATENT,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {"original_max_position_embeddings": CONTEXT},
    "smollm3": {"no_rope_layer_interval": 2},
}


def tiny_model(kind, context=CONTEXT, **settings):
    """Every parameter is random, so that no bias is zero and no gain is one."""
    config_class = transformers.CONFIG_MAPPING[kind]
    known = config_class().to_dict()
    sizes = {name: size for size, names in _SIZES.items() for name in names.split() if name in known}
    sizes |= {name: context for name in _SIZES[CONTEXT].split() if name in known}
    decoder = {"is_decoder": True} if "is_decoder" in known else {}
    config = config_class(**{**sizes, **decoder, **_SPECIAL.get(kind, {}), **settings})
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    return model
