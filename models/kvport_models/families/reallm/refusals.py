"""Refuses the options that are random, crash or give NaN in the original."""

from collections.abc import Collection, Iterator

from kvport_common.errors import KvportError
from kvport_models.families.reallm.config import POINTS, PROJECTIONS, Config
from kvport_models.families.reallm.modules import ACTIVATIONS
from kvport_models.families.reallm.softmax_variants import WEIGHTINGS

RANDOM, CRASHES, NAN = "is random in eval mode", "crashes in the original", "gives NaN in the original"


def check_options(config: Config, has_experts: bool, overridden: Collection[str]) -> None:
    """Raise one error that names every option that cannot be exported."""
    problems = [
        *_shapes(config, overridden),
        *_blocks(config, has_experts),
        *_norms(config),
        *_weighting(config),
        *_linears(config, has_experts),
        *_roundings(config),
    ]
    if problems:
        raise KvportError(
            f"This model cannot be exported: {'; '.join(dict.fromkeys(problems))}. "
            "--set KEY=VALUE changes an option, though the result may no longer be the model that was trained."
        )


def _shapes(config: Config, overridden: Collection[str]) -> Iterator[str]:
    if config.n_embd % config.n_head:
        yield f"n_head {config.n_head} does not divide n_embd {config.n_embd}"
    if config.n_head % config.groups:
        yield f"n_kv_group {config.groups} does not divide n_head {config.n_head}"
    rotated = config.rope_length or config.head_width
    if config.use_rotary_embeddings and (rotated % 2 or rotated > config.head_width):
        yield f"rope_length is {rotated}, and must be even and at most the head's {config.head_width} channels"
    if "rope_length" in overridden and not config.use_rotary_embeddings:
        yield "rope_length needs a model with rotary positions"
    if "sym_rot_num_angles" in overridden and not (config.use_rotary_embeddings and config.rope_variant == "soap"):
        yield "sym_rot_num_angles needs a model with rope_variant=soap"


def _blocks(config: Config, has_experts: bool) -> Iterator[str]:
    if config.gate:
        yield f"gate {RANDOM}: its weights are drawn afresh on every call and never saved"
    if config.mlp_variant == "kan":
        yield f"mlp_variant=kan {CRASHES}"
    if has_experts and config.moe_router_scheme == "noisy_top_k":
        yield f"moe_router_scheme=noisy_top_k {CRASHES}"
    if has_experts and config.moe_top_k > config.n_experts:
        yield "moe_top_k is more than n_experts"
    uses_kan = any(config.linear_kind(projection) == "kan" for projection in PROJECTIONS)
    for option in ("activation_variant", "kan_base_activation") if uses_kan else ("activation_variant",):
        if (name := getattr(config, option)) not in ACTIVATIONS:
            yield f"{option}={name} {CRASHES if name == 'glu' else 'is none of ' + ', '.join(ACTIVATIONS)}"


def _norms(config: Config) -> Iterator[str]:
    if "krmsnorm" in (config.norm_variant_attn, config.norm_variant_output):
        if config.krmsnorm_selection_type == "random":
            yield f"krmsnorm_selection_type=random {RANDOM}"
        if config.krmsnorm_recompute_percentage is not None:
            yield f"krmsnorm_recompute_percentage, unless it is null, {CRASHES}"


def _weighting(config: Config) -> Iterator[str]:
    kind = config.softmax_variant_attn
    if kind not in WEIGHTINGS:
        yield f"softmax_variant_attn={kind} {NAN if kind == 'squareplus' else 'is none of ' + ', '.join(WEIGHTINGS)}"
    if kind == "sigsoftmax" and not config.sigsoftmax_use_euler_base:
        yield f"sigsoftmax_use_euler_base=false {CRASHES}"
    if kind == "exppolymax" and not config.exppolymax_use_euler_base and config.exppolymax_power != 1:
        yield f"exppolymax_use_euler_base=false with an exppolymax_power other than 1 {CRASHES}"
    if kind in ("polymax", "vpolymax") and config.polymax_x_intercept >= 0:
        yield f"a polymax_x_intercept that is not negative {CRASHES}"
    bases = {
        "strongermax_strength": kind == "strongermax",
        "consmax_base": kind in ("consmax", "saturatingconsmax") and not config.consmax_use_euler_base,
        "exppolymax_base": kind == "exppolymax" and not config.exppolymax_use_euler_base,
    }
    for option in (option for option, used in bases.items() if used and getattr(config, option) <= 1):
        yield f"{option} must be more than 1, or hidden keys get weight"
    divisor = f"{kind.removeprefix('v')}_divisor"
    if getattr(config, divisor, 1) == 0:
        yield f"{divisor}=0 {NAN}"


def _linears(config: Config, has_experts: bool) -> Iterator[str]:
    for projection in PROJECTIONS:
        kind, in_mlp = config.linear_kind(projection), projection.startswith("mlp")
        if kind == "bitlinear_optimized":
            yield f"the linear variant bitlinear_optimized {CRASHES}"
        if kind == "kan" and in_mlp and has_experts:
            yield f"the linear variant kan in an expert {CRASHES}"
        if kind == "quantized_linear" and in_mlp and config.mlp_variant == "swiglu":
            yield f"quantized_linear with mlp_variant=swiglu {CRASHES}"
        elif kind == "quantized_linear" and config.bias:
            yield f"quantized_linear with bias {CRASHES}"


def _roundings(config: Config) -> Iterator[str]:
    points = {point: rounding for point in POINTS if (rounding := config.activation_rounding(point))}
    linears = {
        name: config.linear_rounding(name) for name in PROJECTIONS if config.linear_kind(name) == "quantized_linear"
    }
    embeddings = ("wte", "wpe") if config.use_abs_pos_embeddings else ("wte",)
    tables = {name: config.embedding_rounding(name) for name in embeddings}
    for rounding in filter(None, (*points.values(), *linears.values(), *tables.values())):
        if rounding.method == "stochastic_quant":
            yield f"stochastic_quant {RANDOM}"
        if rounding == ("symmetric_quant", 1):
            yield f"symmetric_quant with 1 bit {NAN}"
    if "attn_act_softmax_input" in points:
        yield f"quantize_attn_act_softmax_input, which quantize_attn_act also turns on, {NAN}"
    if points and config.store_activations and config.activations_quant_method != "affine_quant":
        yield f"store_activations with activations_quant_method={config.activations_quant_method} {CRASHES}"
    soap = config.use_rotary_embeddings and config.rope_variant == "soap"
    for point in points.keys() & {"attn_act_qk_mult_q_input", "attn_act_qk_mult_k_input"} if soap else ():
        yield f"rope_variant=soap with quantize_{point} {RANDOM}: it depends on the number of earlier calls"
