"""What is measured: for each table, its files, its cases beyond prompt and decode, and the figures that follow."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from artifacts import BASELINE, NO_KERNELS, Entry
from sources import GPT2, LARGER, LSTM, SMALL

PROMPT, STEPS, LONG_PROMPT, BATCH = 128, 64, 4096, 8
PARAGRAPH = (
    "The harbour at Kelmouth was built in stages over two centuries, and each stage can still be read in its walls."
    " The oldest part, a short quay of rough granite, sheltered the herring boats that gave the town its first "
    "wealth. When the railway arived, the merchants paid for a longer pier, so that coal ships could unload at any "
    "state of the tide. A storm carried away its end within ten years, and the lighthouse that stands there today "
    "rests on the rubble of the first. Fishing declined after the war, and for a generation the basin slowly filled"
    " with sand. It was dredged again when sailing became popular, and the old net lofts are now workshops, a "
    "museum and a small hotel."
)
EDIT = (
    "<|im_start|>user\nCorrect the spelling in this paragraph, and change nothing else.\n\n"
    f"{PARAGRAPH}<|im_end|>\n<|im_start|>assistant\n"
)

OURS, GGUF = ("fp32", "int8", "int4"), ("BF16", "Q8_0", "Q4_K_M")
TWINS = dict(zip(OURS, GGUF, strict=True))
ROUNDED_TO_NEAREST = "--calibration none"

Cases = Callable[[list[int], int], dict[str, tuple]]
"""From a prompt's ids and the round's number, to requests for a worker by name."""


@dataclass(frozen=True)
class Figure:
    """A quantity of `entry`, over the best of `peers` if there are any, or over another quantity of its own."""

    label: str
    entry: Entry
    quantity: str
    peers: tuple[Entry, ...] = ()
    over: str | None = None


@dataclass(frozen=True)
class Table:
    entries: list[Entry]
    """Each is timed on a prompt and on decoding."""
    figures: list[Figure] = field(default_factory=list)
    cases: dict[Entry, Cases] = field(default_factory=dict)
    long: list[Entry] = field(default_factory=list)
    """These also decode after a long prompt."""
    long_prompt: int = LONG_PROMPT
    once: dict[Entry, Cases] = field(default_factory=dict)
    """Cases that need a fresh process, and no rounds."""
    started: list[Entry] = field(default_factory=list)
    """These are timed from the start of their process to their first token."""
    remade: list[Entry] = field(default_factory=list)
    """These are exported again, in turns. Other exports are timed once."""
    steps: int = STEPS
    quality: bool = False

    @property
    def files(self) -> list[Entry]:
        return list(dict.fromkeys([*self.entries, *self.cases, *self.long, *self.once, *self.started, *self.remade]))


def _ours(model: str, precision: str, flags: str = "") -> Entry:
    return Entry(model, "kvport", precision, flags)


def _peers(model: str, precision: str) -> tuple[Entry, Entry]:
    """The default file meets llama.cpp's in the precision of the checkpoint, which is 16 bits for all but GPT-2."""
    twin = "F32" if (model, precision) == (GPT2, "fp32") else TWINS[precision]
    return Entry(model, "genai", precision), Entry(model, "llama.cpp", twin)


def _both(label: str, entry: Entry, *peers: Entry) -> list[Figure]:
    return [Figure(f"{label}: {quantity}", entry, quantity, peers) for quantity in ("decode", "prompt")]


def _each_peer(model: str, precisions: tuple[str, ...], engines: slice = slice(None)) -> Table:
    return _side_by_side([(_ours(model, precision), *_peers(model, precision)[engines]) for precision in precisions])


def _side_by_side(groups: list[tuple[Entry, ...]]) -> Table:
    """Compare the first entry of each group with each of the others."""
    figures = [
        figure
        for ours, *peers in groups
        for peer in peers
        for figure in _both(f"{ours.precision} over {peer.label}", ours, peer)
    ]
    return Table([entry for group in groups for entry in group], figures, quality=True)


def _free_text(tokens: int = 128, **settings: object) -> tuple:
    """It names no seed, as that can switch a draft model off."""
    sampling = {"temperature": 0.8, "top_k": 50, "max_new_tokens": tokens, "ignore_eos": True}
    return "generation", ["Once upon a time"], {**sampling, **settings}


def _batches_and_speculation(ids: list[int], _: int) -> dict[str, tuple]:
    greedy = {"temperature": 0, "max_new_tokens": STEPS, "ignore_eos": True, "speculate": False}
    editing = {"temperature": 0, "max_new_tokens": 140}
    return {
        "one": ("generation", [ids[:32]], greedy),
        "batch": ("generation", [ids[start : start + 32] for start in range(BATCH)], greedy),
        "edit": ("generation", [EDIT], editing),
        "edit plain": ("generation", [EDIT], {**editing, "speculate": False}),
        "free": _free_text(),
        "free plain": _free_text(speculate=False),
    }


def _one_long_and_many_short(ids: list[int], _: int) -> dict[str, tuple]:
    return {"mixed": ("batch_memory", [(ids * 32)[:4000], *(ids[start : start + 32] for start in range(15))], 32)}


def small() -> Table:
    return _each_peer(SMALL, OURS[1:])


def equal_quality() -> Table:
    genai, llama_cpp = _peers(SMALL, "int4")
    # The targets are on the model's own text. The KL column shows what they give on the evaluation text.
    fast, close = (_ours(SMALL, "int4", f"--target-kl {target}") for target in (0.2, 0.05))
    figures = [
        *_both("With --target-kl 0.2, over genai int4", fast, genai),
        *_both("With --target-kl 0.05, over Q4_K_M", close, llama_cpp),
    ]
    return Table([fast, genai, close, llama_cpp], figures, quality=True)


def default() -> Table:
    """The file that no flag gives, beside llama.cpp's of the same 16-bit weights."""
    ours, peer, int8 = _ours(SMALL, "fp32"), _peers(SMALL, "fp32")[1], _ours(SMALL, "int8")
    drafted = replace(ours, draft=int8)
    figures = [
        *_both("Over BF16", ours, peer),
        Figure("File size over BF16's", ours, "mib", (peer,)),
        Figure("Running memory over BF16's", ours, "peak_mib", (peer,)),
        Figure("With its int8 draft on sampled text, over BF16", drafted, "free decode", (peer,), over="decode"),
    ]
    return Table([ours, peer], figures, {drafted: lambda *_: {"free": _free_text(96)}}, quality=True)


def small_long() -> Table:
    ours, peers = _ours(SMALL, "int8"), _peers(SMALL, "int8")
    narrow = _ours(SMALL, "int8", "--kv-cache int8")
    figures = [
        Figure("Decode at 128 tokens, over the faster peer", ours, "short decode", peers),
        Figure("Decode at 2,048 tokens, over the faster peer", ours, "long decode", peers),
        Figure("A prompt of 2,048 with --kv-cache int8, over the default cache", narrow, "long prompt", (ours,)),
    ]
    return Table([], figures, long=[ours, narrow, *peers], long_prompt=2048)


def start() -> Table:
    ours, (genai, llama_cpp) = _ours(SMALL, "int8"), _peers(SMALL, "int8")
    others = [genai, llama_cpp, Entry(SMALL, "unchecked", "int8"), Entry(SMALL, BASELINE, "int8")]
    figures = [Figure(f"First token, over {other.engine}", ours, "first_token", (other,)) for other in others]
    return Table([], figures, started=[ours, *others])


def alone() -> Table:
    int8 = _ours(SMALL, "int8")
    figures = [
        Figure("Speculation, editing a paragraph (int8)", int8, "edit decode", over="edit plain decode"),
        Figure("Speculation, sampled free text (int8)", int8, "free decode", over="free plain decode"),
        Figure("Batch of 8, over one sequence (int8)", int8, "batch decode", over="one decode"),
        Figure("Decode at 4,096 tokens, over 128 (int8)", int8, "long decode", over="short decode"),
    ]
    return Table([], figures, cases={int8: _batches_and_speculation}, long=[int8])


def batch_memory() -> Table:
    int8 = _ours(SMALL, "int8")
    figure = Figure("One long and 15 short: memory over their needs", int8, "mixed gained_mib", over="mixed needed_mib")
    return Table([], [figure], once={int8: _one_long_and_many_short})


def gpt2() -> Table:
    table = _each_peer(GPT2, OURS, slice(1, None))
    loops = [Entry(GPT2, engine, "fp32") for engine in ("torch cached", "torch uncached")]
    figures = [figure for loop in loops for figure in _both(f"fp32 over {loop.engine}", _ours(GPT2, "fp32"), loop)]
    return Table([*loops, *table.entries], table.figures + figures, quality=True)


def larger() -> Table:
    return _each_peer(LARGER, OURS[1:])


def billion() -> Table:
    """Its int4 is rounded to nearest: calibration means nothing on random weights."""
    plain, int8, int4 = _ours("1B", "fp32"), _ours("1B", "int8"), _ours("1B", "int4", ROUNDED_TO_NEAREST)
    table = _side_by_side(
        [(plain, _peers("1B", "fp32")[1]), (int8, *_peers("1B", "int8")), (int4, *_peers("1B", "int4"))]
    )
    return Table(table.entries, table.figures, steps=32)


def billion_export() -> Table:
    ours, genai = _ours("1B", "int8"), _peers("1B", "int8")[0]
    figure = Figure("Export to int8: time over genai's builder", ours, "remake_seconds", (genai,))
    return Table([], [figure], remade=[ours, genai])


def billion_long() -> Table:
    files = _ours("1B", "int4", ROUNDED_TO_NEAREST), _ours("1B", "int4", f"{ROUNDED_TO_NEAREST} --kv-cache int8")
    peers = _peers("1B", "int4")
    figures = [
        Figure(f"{ours.label} at 4,096 tokens, over {peer.label}: {quantity}", ours, f"long {quantity}", (peer,))
        for ours in files
        for peer in peers
        for quantity in ("decode", "prompt")
    ]
    return Table([], figures, long=[*files, *peers])


def largest() -> Table:
    """Only its memory is of interest. So many layers of random weights amplify rounding past the default KL limit."""
    return Table([_ours("8B", "int4", f"{ROUNDED_TO_NEAREST} --max-kl 5")], steps=8)


def draft() -> Table:
    plain, peers = _ours(LARGER, "fp32"), _peers(LARGER, "fp32")
    # A draft with random weights is never right.
    good, bad = (replace(plain, draft=other) for other in (_ours(LARGER, "int8"), _ours("Dense", "int8")))
    figures = [
        Figure("With its int8 draft, over the faster peer", good, "free decode", peers, over="decode"),
        Figure("With its int8 draft, over none", good, "free decode", (plain,)),
        Figure("With a draft of random weights, over none", bad, "free decode", (plain,)),
    ]
    cases: dict[Entry, Cases] = dict.fromkeys((good, plain, bad), lambda *_: {"free": _free_text(96)})
    return Table([*peers, plain], figures, cases, steps=32)


def mixture() -> Table:
    pair = [_ours("Mixture", "int8"), _ours("Dense", "int8")]
    return Table(pair, _both("Over the dense model", *pair))


def state_space() -> Table:
    pairs = [(_ours(model, "int8"), _peers(model, "int8")[1]) for model in ("Mamba-130M", "Mamba2-130M")]
    figures = []
    for ours, peer in pairs:
        figures += _both(f"{ours.model} over llama.cpp", ours, peer)
        figures += [Figure(f"{ours.model}: decode at 4,096 over 128", ours, "long decode", over="short decode")]
    return Table([entry for pair in pairs for entry in pair], figures, long=[ours for ours, _ in pairs])


def hybrid(model: str) -> Table:
    entries = [_ours(model, "int4", ROUNDED_TO_NEAREST), *_peers(model, "int4")]
    return Table(entries, _both("Over the faster peer", *entries), steps=32)


def lstm() -> Table:
    ours, torch = _ours(LSTM, "fp32"), Entry(LSTM, "torch with its state", "fp32")
    flat = Figure("Decode at 4,096 over 128", ours, "long decode", over="short decode")
    return Table([ours, torch], [*_both("Over torch", ours, torch), flat], long=[ours])


def baseline(model: str, precisions: tuple[str, ...], steps: int = STEPS) -> Table:
    """This checkout, with and without its kernels, beside another."""
    entries, figures = [], []
    for precision in precisions:
        ours, stock, before = (Entry(model, engine, precision) for engine in ("kvport", NO_KERNELS, BASELINE))
        entries += [ours, stock, before]
        figures += _both(f"{precision} over the baseline", ours, before)
        figures += _both(f"{precision} without the kernels, over the baseline", stock, before)
        figures += [Figure(f"{precision} over the baseline: export time", ours, "make_seconds", (before,))]
    return Table(entries, figures, steps=steps)


TABLES = {
    "default": default(),
    "135M": small(),
    "equal-quality": equal_quality(),
    "135M-long": small_long(),
    "start": start(),
    "alone": alone(),
    "batch-memory": batch_memory(),
    "gpt2": gpt2(),
    "360M": larger(),
    "1B": billion(),
    "1B-long": billion_long(),
    "1B-export": billion_export(),
    "8B": largest(),
    "draft": draft(),
    "mixture": mixture(),
    "state-space": state_space(),
    "lfm2": hybrid("LFM2-350M"),
    "qwen3.5": hybrid("Qwen3.5-0.8B"),
    "lstm": lstm(),
    "baseline": baseline(SMALL, OURS[:2]),
    "1B-baseline": baseline("1B", OURS[:1], steps=32),
    "1B-calibration": baseline("1B", OURS[2:], steps=32),
}
