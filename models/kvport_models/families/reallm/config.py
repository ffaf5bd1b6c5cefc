"""Reads the fork's options. One that a file lacks takes the default of the fork's config class, as it does there."""

from typing import Annotated, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from kvport_common.errors import KvportError, Remedy
from kvport_models.checkpoints.checkpoint import Checkpoint
from kvport_models.families import nanogpt
from kvport_models.options import LoadOptions
from kvport_models.settings.stored import Layers, Settings, Size, parse, refuse_fork, stored_settings

Switch = Annotated[bool, BeforeValidator(lambda value: False if value is None else value)]
"""The trainer stores None for some flags that were not given."""
Bits = Annotated[int, Field(ge=1, le=32)]
Method = Literal["symmetric_quant", "affine_quant", "stochastic_quant"]
Norm = Literal["layernorm", "rmsnorm", "prmsnorm", "krmsnorm"]
Linear = Literal["linear", "quantized_linear", "bitlinear", "bitlinear_1p58", "bitlinear_optimized", "kan"]

PROJECTIONS = {
    "attn_q": "q",
    "attn_k": "k",
    "attn_v": "v",
    "attn_proj": "attn_proj",
    "mlp_up": "mlp_up",
    "mlp_down": "mlp_down",
}
"""Each linear's name in the quantize_linear_* options, and in the linear_variant_* ones."""


class Rounding(NamedTuple):
    """How a tensor is fake-quantized."""

    method: Method
    bits: int


class Config(Settings):
    """The `model_args` that the fork stores."""

    vocab_size: Size
    n_layer: Layers
    n_embd: Size
    n_head: Size = 12
    n_kv_group: Size | None = 12
    block_size: Size = 1024
    window_size: Annotated[int, Field(ge=0)] | None = 128
    bias: Switch = False
    gate: Switch = False
    use_post_ln: Switch = True
    use_parallel_mlp: Switch = False
    mlp_variant: Literal["mlp", "swiglu", "kan"] = "mlp"
    activation_variant: str = "gelu"

    use_moe: Switch = False
    moe_layer_freq: int = 2
    n_experts: Layers = 8
    moe_top_k: Layers = 2
    moe_router_scheme: Literal["softmax", "noisy_top_k"] = "softmax"

    norm_variant_attn: Norm = "rmsnorm"
    norm_variant_output: Norm = "rmsnorm"
    prmsnorm_pct: Annotated[float, Field(gt=0, le=1000)] = 0.0625
    krmsnorm_num: Size = 10
    krmsnorm_quantize_type: Literal["none", "int8", "int16"] = "int8"
    krmsnorm_enable_gain: Switch = True
    krmsnorm_selection_type: Literal["first", "last", "random"] = "last"
    krmsnorm_recompute_percentage: float | None = 0.05

    use_abs_pos_embeddings: Switch = True
    use_rotary_embeddings: Switch = False
    use_fire_embeddings: Switch = False
    shared_fire_embeddings: Switch = False
    rope_variant: Literal["rope", "soap"] = "rope"
    rope_length: Size | None = 8
    sym_rot_num_angles: Size = 512

    softmax_variant_attn: str = "softmax"
    div_by_seq_len: Switch = False
    softermax_use_xmax: Switch = True
    strongermax_strength: float = 2.0
    strongermax_sum_to_1: Switch = False
    strongermax_divisor: float = 1.0
    strongermax_use_xmax: Switch = True
    sigsoftmax_use_euler_base: Switch = True
    sigsoftmax_base: float = 2.0
    consmax_initial_beta: float = 2.0
    consmax_initial_gamma: float = 100.0
    consmax_use_euler_base: Switch = True
    consmax_base: float = 2.0
    consmax_saturation: float = 11.0
    consmax_learnable_beta: Switch = True
    consmax_learnable_gamma: Switch = True
    polymax_x_intercept: float = -100.0
    polymax_y_intercept: float = 1.0
    polymax_power: float = 2.0
    polymax_divisor: float = 1000.0
    exppolymax_use_euler_base: Switch = True
    exppolymax_base: float = 2.719
    exppolymax_y_intercept: float = 1.0
    exppolymax_power: float = 2.0
    exppolymax_divisor: float = 1.0
    relumax_divisor: float = 256.0
    softplus_divisor: float = 256.0
    squareplus_divisor: float = 256.0

    linear_variant_attn: Linear = "linear"
    linear_variant_q: Linear | None = None
    linear_variant_k: Linear | None = None
    linear_variant_v: Linear | None = None
    linear_variant_attn_proj: Linear | None = None
    linear_variant_mlp: Linear = "linear"
    linear_variant_mlp_up: Linear | None = None
    linear_variant_mlp_down: Linear | None = None
    kan_poly_order: Annotated[int, Field(ge=0, le=256)] = 3
    kan_base_activation: str = "silu"
    kan_middle_layers: list[Size] = Field(default=[], max_length=256)

    quantize_wte: Switch = False
    quantize_wte_method: Method = "affine_quant"
    quantize_wte_bits: Bits = 8
    quantize_wpe: Switch = False
    quantize_wpe_method: Method = "affine_quant"
    quantize_wpe_bits: Bits = 8
    quantize_linear_method: Method = "affine_quant"
    quantize_linear_bits: Bits = 8
    quantize_linear_attn_q_method: Method | None = None
    quantize_linear_attn_q_bits: Bits | None = None
    quantize_linear_attn_k_method: Method | None = None
    quantize_linear_attn_k_bits: Bits | None = None
    quantize_linear_attn_v_method: Method | None = None
    quantize_linear_attn_v_bits: Bits | None = None
    quantize_linear_attn_proj_method: Method | None = None
    quantize_linear_attn_proj_bits: Bits | None = None
    quantize_linear_mlp_up_method: Method | None = None
    quantize_linear_mlp_up_bits: Bits | None = None
    quantize_linear_mlp_down_method: Method | None = None
    quantize_linear_mlp_down_bits: Bits | None = None

    activations_quant_method: Method = "affine_quant"
    store_activations: Switch = False
    quantize_attn_act: Switch = False
    quantize_attn_act_bits: Bits = 8
    quantize_attn_act_input: Switch = False
    quantize_attn_act_input_bits: Bits | None = None
    quantize_attn_act_qk_mult_q_input: Switch = False
    quantize_attn_act_qk_mult_q_input_bits: Bits | None = None
    quantize_attn_act_qk_mult_k_input: Switch = False
    quantize_attn_act_qk_mult_k_input_bits: Bits | None = None
    quantize_attn_act_softmax_input: Switch = False
    quantize_attn_act_softmax_input_bits: Bits | None = None
    quantize_attn_act_pv_mult_p_input: Switch = False
    quantize_attn_act_pv_mult_p_input_bits: Bits | None = None
    quantize_attn_act_pv_mult_v_input: Switch = False
    quantize_attn_act_pv_mult_v_input_bits: Bits | None = None
    quantize_attn_act_pv_mult_output: Switch = False
    quantize_attn_act_pv_mult_output_bits: Bits | None = None
    quantize_attn_act_output: Switch = False
    quantize_attn_act_output_bits: Bits | None = None
    quantize_mlp_act: Switch = False
    quantize_mlp_act_bits: Bits = 8
    quantize_mlp_act_input: Switch = False
    quantize_mlp_act_input_bits: Bits | None = None
    quantize_mlp_act_activation_input: Switch = False
    quantize_mlp_act_activation_input_bits: Bits | None = None
    quantize_mlp_act_activation_output: Switch = False
    quantize_mlp_act_activation_output_bits: Bits | None = None
    quantize_mlp_act_output: Switch = False
    quantize_mlp_act_output_bits: Bits | None = None

    # These change no logit. A shared module is stored under each of its layers' names.
    shared_attn_size: int = 1
    shared_attn_sym: Switch = False
    shared_mlp_size: int = 1
    shared_mlp_sym: Switch = False
    softmax_variant_output: str = "softmax"
    dropout: float = 0.0
    use_gradient_checkpointing: Switch = False
    quantization_warmup_iters: int = 100
    embedding_mean_init: float = 0.0
    embedding_std_init: float = 0.02
    linear_mean_init: float = 0.0
    linear_std_init: float = 0.02

    @property
    def head_width(self) -> int:
        """The number of channels in each head."""
        return self.n_embd // self.n_head

    @property
    def groups(self) -> int:
        """The number of key-value heads."""
        return self.n_kv_group or self.n_head

    def linear_kind(self, projection: str) -> Linear:
        """Return the kind of linear layer that one of PROJECTIONS has."""
        group = projection.partition("_")[0]
        return getattr(self, f"linear_variant_{PROJECTIONS[projection]}") or getattr(self, f"linear_variant_{group}")

    def linear_rounding(self, projection: str) -> Rounding:
        """Return how the weight of one of PROJECTIONS is quantized."""
        method = getattr(self, f"quantize_linear_{projection}_method") or self.quantize_linear_method
        return Rounding(method, getattr(self, f"quantize_linear_{projection}_bits") or self.quantize_linear_bits)

    def embedding_rounding(self, table: str) -> Rounding | None:
        """Return how `wte` or `wpe` is quantized, or None if it is not."""
        rounding = Rounding(getattr(self, f"quantize_{table}_method"), getattr(self, f"quantize_{table}_bits"))
        return rounding if getattr(self, f"quantize_{table}") else None

    def activation_rounding(self, point: str) -> Rounding | None:
        """Return how the activations at one of POINTS are quantized, or None if they are not."""
        group = f"quantize_{point.partition('_')[0]}_act"
        bits = getattr(self, f"quantize_{point}_bits") or getattr(self, f"{group}_bits")
        on = getattr(self, f"quantize_{point}") or getattr(self, group)
        return Rounding(self.activations_quant_method, bits) if on else None


POINTS = [name.removeprefix("quantize_") for name in Config.model_fields if "_act_" in name and "_bits" not in name]
"""Where activations can be quantized."""


def read_config(checkpoint: Checkpoint, options: LoadOptions) -> Config:
    """Return the checkpoint's options with --set applied. One that this commit of the fork lacks is refused."""
    stored = stored_settings(checkpoint, options)
    if not stored and not options.overrides:
        raise KvportError(
            f"{checkpoint.path} has no model_args, and the tensors do not show them. Give --config FILE.json.",
            Remedy(config="FILE.json"),
        )
    overrides = refuse_fork("ReaLLMASIC's nanoGPT at a5e75924", Config.model_fields, {"model_args": stored}, options)
    return parse(Config, {**nanogpt.stored_sizes(checkpoint), **stored}, overrides)
