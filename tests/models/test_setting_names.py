"""What a setting's name is taken to say. The names are those of public training code."""

import pytest

from kvport_models.settings.names import affects_logits, canonical_name


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("n_head rope_theta window_size activation logit_softcap norm_eps attn_temperature embedding_gain", True),
        ("max_loop_iters n_experts_per_tok use_post_ln output_multiplier chunk_size layer_decay", True),
        ("lr embedding_lr weight_decay batchSize max_iters eval_interval out_dir wandb_run_name seed", False),
        ("attn_pdrop dropouth init_std grad_clip beta2 adam_eps temperature top_k aux_loss_weight block_size", False),
    ],
)
def test_which_settings_may_change_the_logits(names, expected):
    assert [name for name in names.split() if affects_logits(name) != expected] == []


def test_a_trainers_word_counts_where_the_forward_pass_reads_it():
    assert all(affects_logits(name, is_read=True) for name in ("ttt_base_lr", "lambda_init", "rope_version"))
    assert not affects_logits("dropout", is_read=True)


def test_the_usual_names_of_one_setting():
    groups = [
        "n_head num_heads nhead heads num_attention_heads",
        "n_kv_heads num_key_value_heads n_query_groups",
        "num_key_value_groups",
        "window sliding_window window_size",
        "use_window",
        "bias use_bias",
        "n_experts num_experts",
        "use_experts",
    ]
    meanings = [set(map(canonical_name, group.split())) for group in groups]
    assert all(len(one) == 1 for one in meanings) and len(set.union(*meanings)) == len(groups)
