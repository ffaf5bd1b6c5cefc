"""Recognises gated linear attention and the delta rule, in any parallel, chunked or looped form.

    total = log_decay.cumsum(1)                                  becomes        y = LinearAttention(q, k, v, log_decay)
    y = (q @ k.mT * exp(total - total.mT)).tril() @ v

Each way of assigning the region's inputs to the parts of the recurrence is tried on a few positions of one head. The
one that fits must then explain all heads of another sample. `algebra.py` says why that is enough.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import count, islice

import torch
from torch import Tensor

from kvport_exporter.ir import build
from kvport_exporter.ir.analysis.ranges import Range
from kvport_exporter.ir.evaluate import measure
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Constant, Reduce, Unary, kind_of
from kvport_exporter.ir.sizes import LENGTH, SPAN, resized
from kvport_exporter.ir.stateful import Argument, LinearAttention, PrependWindow, linear_attention
from kvport_exporter.passes.cache.mixers.algebra import EXPONENTIAL, is_made_of
from kvport_exporter.passes.cache.region import Region, Sample, is_close

_FEW = 6
_MAX_FORMS, _MAX_FITS = 4000, 8
"""The budget of one region: forms that are tried on a few positions, and on a whole sample."""
_MAX_MISSES = 12_000
"""The budget of a model, at about a millisecond each. After it, only the forms of its earlier layers are tried."""
_FLOATS = (torch.float32, torch.float64)
_GATES = ("log decay", "decay", "rate", "write", "log write", "read", "divisor", "log divisor")
"""What an input with one number for each head may be."""
_NOT_DELAYED = {"skip", "rate", "write", "log write", "read", "divisor", "log divisor"}

Parts = dict[str, int]
"""Which input plays which part."""


@dataclass(frozen=True)
class Form:
    """One guess at the recurrence that a region computes."""

    parts: Parts
    heads: int
    key_width: int
    delayed: bool = False
    """A position reads the state before it writes to it. Its own value may count apart, as in RWKV."""


@dataclass
class Search:
    """What the searches of one model share: the forms that have fitted, and the budget spent."""

    fitted: list[Form] = field(default_factory=list)
    misses: int = 0


def as_linear_attention(region: Region, length: int, search: Search) -> Node | None:
    """Return the `LinearAttention` that the region computes on a text of this length, if there is one."""
    if len(region.arguments) > 7 or any(x.dtype not in _FLOATS for x in (region.output, *region.arguments)):
        return None
    if not is_made_of(region, EXPONENTIAL):
        return None
    sample = region.sample(length)
    forms = list(islice(_forms(region), _MAX_FORMS))
    forms += [replace(form, delayed=True) for form in forms if not form.parts.keys() & _NOT_DELAYED]
    forms.sort(key=lambda form: form not in search.fitted)
    if not forms or length < _FEW:
        return None
    expected, fits = region.run(sample), count()

    @cache
    def constant_decay(source: int, heads: int, logs: frozenset[int]) -> Tensor:
        """Measure a constant log decay, which is no input, from how an impulse fades."""
        inputs = [torch.full_like(x, index not in logs) for index, x in enumerate(sample)]
        inputs[source][1:] = 0
        response = region.run(inputs).unflatten(1, (heads, -1))[:, :, 0]
        return (response[2] / response[1]).log()

    for form in forms:
        if search.misses >= _MAX_MISSES and form not in search.fitted:
            break
        parts, decays = form.parts, [None]
        if (
            not parts.keys() & {"log decay", "decay", "rate"}
            and (source := parts.get("value", parts.get("key"))) is not None
        ):
            logs = frozenset(index for part, index in parts.items() if part.startswith("log"))
            decays.append(constant_decay(source, form.heads, logs))  # type: ignore[arg-type]
        for decay in decays:
            if _fits_first_head(form, decay, sample, expected) and next(fits) < _MAX_FITS:
                found = _fitted(region, form, decay, sample, expected)
                other = region.sample(length, seed=1)
                if is_close(region.run(other, found), region.run(other)):
                    search.fitted.append(form)
                    return found
            search.misses += 1
    return None


def _forms(region: Region) -> Iterator[Form]:
    """Yield the forms that the widths and signs of the region's inputs allow."""
    widths = [layout.width for layout in region.layouts]
    kinds = set(map(kind_of, region.all_nodes))
    lacking = set() if "exp" in kinds else {"log decay", "log write", "log divisor"}
    lacking |= set() if kinds & {"div", "reciprocal", "exp"} else {"divisor"}
    lasts = [
        next((size for size in reversed(layout.channels) if size > 1), 1) for layout in (region.layout, *region.layouts)
    ]
    for heads in dict.fromkeys((region.layout.width // lasts[0], region.layout.width)):
        for key_width in dict.fromkeys([*lasts[1:], 1]):
            choices = [
                _possible_parts(*one, region.layout.width, heads, key_width)
                for one in zip(widths, region.ranges, strict=True)
            ]
            choices = [[part for part in parts if part not in lacking] for parts in choices]
            for parts in islice(_assignments(choices, {}), 16 * _MAX_FORMS):
                has_keys = {"query", "key"} <= parts.keys() and not widths[parts["query"]] % widths[parts["key"]]
                has_values = "value" in parts or heads == region.layout.width
                if has_values and (has_keys or (key_width == 1 and not parts.keys() & {"query", "key"})):
                    yield Form(parts, heads, key_width)


def _possible_parts(width: int, bounds: Range, output: int, heads: int, key_width: int) -> list[str]:
    """Return the parts that an input can play. The kernel takes a decay's logarithm, so it may not be negative."""
    gates = _GATES if width in (1, heads) else _GATES[:2] if width == heads * key_width else ()
    parts = [gate for gate in gates if gate != "decay" or bounds.low >= 0]
    if width == output:
        parts = ["value", "skip", *parts]
    if width % key_width == 0 and heads % (width // key_width) == 0:
        parts = ["query", "key", *parts]
    return parts


def _assignments(choices: list[list[str]], parts: Parts) -> Iterator[Parts]:
    if len(parts) == len(choices):
        yield parts
        return
    for part in choices[len(parts)]:
        if part not in parts and not {"decay", "log decay"} <= {part, *parts}:
            yield from _assignments(choices, {**parts, part: len(parts)})


def _first_head(form: Form, fixed_decay: Tensor | None, sample: Sample) -> Tensor:
    """Compute the form for the first head and the first few positions."""

    def part(name: str, width: int = 1) -> Tensor | None:
        return sample[form.parts[name]][None, :_FEW, None, :width] if name in form.parts else None

    def both(name: str) -> Tensor:
        plain, logarithm = part(name), part(f"log {name}")
        return (ones if plain is None else plain) * (1 if logarithm is None else logarithm.exp())

    ones = torch.ones(1, _FEW, 1, 1).double()
    value_width = sample[form.parts["value"]].shape[1] // form.heads if "value" in form.parts else 1
    decays = form.parts.get("decay", form.parts.get("log decay"))
    decay_width = 1 if decays is None else max(sample[decays].shape[1] // form.heads, 1)
    decay = part("log decay", decay_width) if (factor := part("decay", decay_width)) is None else factor.log()
    decay = decay if fixed_decay is None else ones * fixed_decay[0]
    q, k, v, write, read, divisor = (
        ones if x is None else x
        for x in (
            part("query", form.key_width),
            part("key", form.key_width),
            part("value", value_width),
            both("write"),
            part("read"),
            both("divisor"),
        )
    )
    if form.delayed:
        k, v = (torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1]], 1) for x in (k, v))
        decay = decay if decay is None else decay.roll(1, 1)
    return (linear_attention(q, k, v * write, decay, part("rate")) * read / divisor)[0, :, 0]


def _fits_first_head(form: Form, fixed_decay: Tensor | None, sample: Sample, expected: Tensor) -> bool:
    found = _first_head(form, fixed_decay, sample)
    wanted = expected[:_FEW, : found.shape[1]]
    skip = _skipped(form, [x[:_FEW] for x in sample])[:, : found.shape[1]] if _may_skip(form) else None
    gain, through = _gains(found, skip, wanted)
    return bool(gain.abs().max() > 1e-9) and is_close(gain * found + (0 if skip is None else through * skip), wanted)


def _may_skip(form: Form) -> bool:
    return bool(form.parts.keys() & {"skip", "value"})


def _skipping(form: Form, inputs: Sequence[Node]) -> Node:
    """Return the skip connection: what may reach the output without passing through the state."""
    x = inputs[form.parts.get("skip", form.parts.get("value", 0))]
    if not (form.delayed and "query" in form.parts):
        return x
    tokens, query, key = x.shape[:2], inputs[form.parts["query"]], inputs[form.parts["key"]]
    runs = key.shape[2] // form.key_width
    query, key = (
        build.reshape(one, (*tokens, runs, one.shape[2] // key.shape[2], form.key_width)) for one in (query, key)
    )
    own = Reduce(build.mul(query, key), 4, "sum")
    values = build.reshape(x, (*own.shape[:4], x.shape[2] // (runs * own.shape[3])))
    return build.reshape(build.mul(values, own), x.shape)


def _skipped(form: Form, sample: Sample) -> Tensor:
    given: dict[Node, Tensor] = {Argument("input", (1, *x.shape), x.dtype): x[None] for x in sample}
    return measure(_skipping(form, list(given)), {}, given)[0]


def _gains(found: Tensor, skip: Tensor | None, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Fit, for each channel by least squares, the factors of the recurrence and of the skip connection."""
    skip = torch.zeros_like(found) if skip is None else skip
    aa, ab, bb, ay, by = (
        (x * y).sum(0) for x, y in ((found, found), (found, skip), (skip, skip), (found, wanted), (skip, wanted))
    )
    bb = bb + (bb == 0)
    determinant = aa * bb - ab * ab
    return (ay * bb - by * ab) / determinant, (by * aa - ay * ab) / determinant


def _fitted(region: Region, form: Form, fixed_decay: Tensor | None, sample: Sample, expected: Tensor) -> Node:
    """Build the form's graph, with the gains that best explain the sample."""
    plain = _graph(region, form, fixed_decay, 1.0)
    has_skip = _may_skip(form)
    gain, through = _gains(region.run(sample, plain), _skipped(form, sample) if has_skip else None, expected)
    is_uniform = torch.allclose(gain, gain[0], rtol=1e-7, atol=0)
    y = _graph(region, form, fixed_decay, float(gain[0])) if is_uniform else build.mul(plain, Constant(gain.float()))
    skips = has_skip and through.abs().max() > 1e-8 * gain.abs().max()
    if skips:
        y = build.add(y, build.mul(_skipping(form, _in_float32(region)), Constant(through.float())))
    return build.cast(y, region.output.dtype)


def _in_float32(region: Region) -> list[Node]:
    """Cast the inputs to float32. Only the parallel form may need float64, for its sums of decays."""
    return [build.cast(x, torch.float32) for x in region.arguments]


def _earlier(x: Node) -> Node:
    """Return x delayed by one position."""
    window = PrependWindow(build.reshape(x, resized(x.shape, 1, SPAN)), 1)
    return build.reshape(build.narrow(window, 1, 0, SPAN), x.shape)


def _graph(region: Region, form: Form, fixed_decay: Tensor | None, scale: float) -> Node:
    """Build the form's `LinearAttention`, with its gates around it."""
    tokens, heads = (region.batch, LENGTH), form.heads
    inputs = _in_float32(region)
    part = {name: inputs[index] for name, index in form.parts.items()}
    part |= {name: build.expand(x, (*tokens, heads)) for name, x in part.items() if name in _GATES and x.shape[2] == 1}
    decay = Unary("log", part["decay"]) if "decay" in part else part.get("log decay")
    if fixed_decay is not None and fixed_decay.abs().max() > 1e-12:
        decay = build.expand(Constant(fixed_decay.float()), (*tokens, heads))

    def times(x: Node, factor: Node | None, kind: str = "mul") -> Node:
        if factor is None:
            return x
        split = build.reshape(x, (*tokens, heads, x.shape[2] // heads))
        return build.reshape(build.binary(kind, split, build.reshape(factor, (*tokens, heads, 1))), x.shape)

    write, top = part.get("log write"), part.get("log divisor")
    if top is not None:  # The state is kept divided by it, since the two may overflow apart.
        change = build.sub(_earlier(top), top)
        decay = change if decay is None else times(decay, change, "add")
        write = Unary("neg", top) if write is None else build.sub(write, top)
    ones = build.full((*tokens, heads), 1)
    value = times(times(part.get("value", ones), part.get("write")), write and Unary("exp", write))
    query, key = part.get("query", ones), part.get("key", ones)
    if (sharing := query.shape[2] // key.shape[2]) > 1:  # The kernel wants a key for each query.
        each = build.reshape(key, (*tokens, key.shape[2] // form.key_width, 1, form.key_width))
        key = build.reshape(build.expand(each, resized(each.shape, 3, sharing)), query.shape)
    if form.delayed:
        key, value, decay = _earlier(key), _earlier(value), _earlier(decay) if decay and decay.data_dependent else decay
    y = LinearAttention(query, key, value, decay, part.get("rate"), heads, key.shape[2] // form.key_width, scale)
    return times(times(y.at(region.output.origin), part.get("read")), part.get("divisor"), "div")
