"""Defines each of kvport's own CPU kernels as a local function of the file, whose body is stock operators.

Where the library of `kvport.kernels` is loaded, ONNX Runtime runs its operator of the same name. Elsewhere it inlines
the body, which is thus both the fallback and the kernel's specification.
"""

from collections.abc import Iterable

import onnx

from kvport.kernels import DOMAIN, PANEL

_ATTENTION = """
    {name} <num_heads, kv_num_heads, scale, softcap, local_window_size, do_rotary>
    (qkv, past_key, past_value, last_positions, total_length, {scales}cos, sin) => (y, present_key, present_value) {{
        y, present_key, present_value = com.microsoft.GroupQueryAttention <
            num_heads: int = @num_heads, kv_num_heads: int = @kv_num_heads, scale: float = @scale,
            softcap: float = @softcap, local_window_size: int = @local_window_size, do_rotary: int = @do_rotary{cache}
        > (qkv, "", "", past_key, past_value, last_positions, total_length, cos, sin{scale_inputs})
    }}"""
_BODIES = {
    # ONNX Runtime widens the weight once, when it loads the file.
    "MatMul16": """
        MatMul16 (x, panels) => (y) {
            by_input = Transpose <perm = [1, 0, 2]> (panels)
            matrix = Flatten (by_input)
            weight = Cast <to = 1> (matrix)
            y = MatMul (x, weight)
        }""",
    # The ids are token ids, so none is negative. The kernel refuses one that is.
    "Gather16": f"""
        Gather16 (ids, panels) => (y) {{
            size = Constant <value_int = {PANEL}> ()
            last_two = Constant <value_ints = [-2, -1]> ()
            last = Constant <value_ints = [-1]> ()
            which = Div (ids, size)
            own = Gather (panels, which)
            place = Mod (ids, size)
            column = Unsqueeze (place, last_two)
            depth = Shape <start = 1, end = 2> (panels)
            one = Constant <value_ints = [1]> ()
            shape = Concat <axis = 0> (depth, one)
            columns = Expand (column, shape)
            picked = GatherElements <axis = -1> (own, columns)
            rows = Squeeze (picked, last)
            y = Cast <to = 1> (rows)
        }}""",
    "SwiGLU": """
        SwiGLU (x) => (y) {
            gate, up = Split <axis = -1, num_outputs = 2> (x)
            active = com.microsoft.QuickGelu <alpha = 1.0> (gate)
            y = Mul (active, up)
        }""",
    "CachedAttention": _ATTENTION.format(name="CachedAttention", scales="", cache="", scale_inputs=""),
    "CachedAttentionInt8": _ATTENTION.format(
        name="CachedAttentionInt8",
        scales="key_scales, value_scales, ",
        cache=', k_quant_type = "PER_CHANNEL", v_quant_type = "PER_CHANNEL", kv_cache_bit_width = 8',
        scale_inputs=', "", "", "", key_scales, value_scales',
    ),
}


def functions(names: Iterable[str], opset: int) -> list[onnx.FunctionProto]:
    """Return the local functions for those of the named operators that are kvport's."""
    header = f'<domain: "{DOMAIN}", opset_import: ["" : {opset}, "com.microsoft" : 1]>'
    return [onnx.parser.parse_function(header + _BODIES[name]) for name in sorted(_BODIES.keys() & set(names))]
