"""The benchmark's results as Markdown tables and a chart."""

from importlib.metadata import version
from pathlib import Path

import numpy as np
from artifacts import Entry

Results = dict[str, dict[str, list[float]]]
"""By entry and quantity, the value of each round."""

TWINS = {"fp32": "F32", "int8": "Q8_0", "int4": "Q4_K_M"}
OWN_RATIOS = {
    "Decode at 1,024 tokens of context, over 128 (fp32)": ("fp32", "long decode", "short decode"),
    "Speculation, editing a paragraph (int8)": ("int8", "edit decode", "edit plain decode"),
    "Speculation, sampled free text (int8)": ("int8", "free decode", "free plain decode"),
    "Batch of 8, over one sequence (int8)": ("int8", "batch decode", "one decode"),
}
COLOURS = {"kvport": "#0b6bcb", "genai": "#c2410c", "llama.cpp": "#4d7c0f"}


def spread(values: list[float] | np.ndarray, digits: int = 0) -> str:
    low, middle, high = np.percentile(values, [25, 50, 75])
    return f"{middle:,.{digits}f} ({low:,.{digits}f}–{high:,.{digits}f})"


def table(header: list[str], rows: list[list[str]]) -> None:
    print("", *(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]), sep="\n")


def print_tables(entries: list[Entry], results: Results) -> None:
    cpu = next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name"))
    packages = ", ".join(f"{name} {version(name)}" for name in ("onnxruntime", "onnxruntime-genai", "torch"))
    print(f"{cpu.partition(': ')[2]}; {packages}. Medians, with their quartiles.")
    for model in dict.fromkeys(entry.model for entry in entries):
        own = [entry for entry in entries if entry.model == model]
        bandwidth = float(np.median(results[own[0].name]["bandwidth"]))
        print(f"\n### {model.rpartition('/')[2]}\n\nMemory reads at {bandwidth / 1e9:.1f} GB/s.")
        _absolute(own, results)
        _ratios(own, results, bandwidth)


def _absolute(entries: list[Entry], results: Results) -> None:
    columns = {"KL": ("kl", ".4f"), "File MiB": ("mib", ",.0f"), "First token s": ("first_token", ".1f")}
    columns |= {
        "Peak MiB": ("peak_mib", ",.0f"),
        "Export s": ("make_seconds", ".0f"),
        "Export MiB": ("make_peak_mib", ",.0f"),
    }
    rows = []
    for entry in entries:
        found = results[entry.name]
        shown = {name: values for name, values in found.items() if entry.engine != "llama.cpp" or "make" not in name}
        cells = [format(abs(np.median(shown[key])), style) if key in shown else "" for key, style in columns.values()]
        rows.append([f"{entry.engine} {entry.precision}", spread(found["prompt"]), spread(found["decode"], 1), *cells])
    table(["", "Prompt tokens/s", "Decode tokens/s", *columns], rows)


def _ratios(entries: list[Entry], results: Results, bandwidth: float) -> None:
    """Each ratio is taken within a round."""
    ours = {entry.precision: results[entry.name] for entry in entries if entry.engine == "kvport"}
    rows = []
    for precision, found in ours.items():
        for peer in entries:
            if peer.engine != "kvport" and peer.precision in (precision, TWINS[precision]):
                ratios = [spread(np.divide(found[key], results[peer.name][key]), 2) for key in ("prompt", "decode")]
                rows.append([f"{precision} over {peer.engine} {peer.precision}", *ratios])
    table(["kvport", "Prompt", "Decode"], rows)
    rows = [
        [
            f"Share of memory bandwidth in decoding ({precision})",
            f"{np.median(found['decode']) * found['mib'][0] * 2**20 / bandwidth:.0%}",
        ]
        for precision, found in ours.items()
    ]
    for label, (precision, above, below) in OWN_RATIOS.items():
        if above in ours.get(precision, {}):
            rows.append([label, spread(np.divide(ours[precision][above], ours[precision][below]), 2)])
    table(["kvport alone", ""], rows)


def draw_chart(entries: list[Entry], results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    models = list(dict.fromkeys(entry.model for entry in entries))
    figure = Figure(figsize=(4.3 * len(models), 4), layout="constrained")
    for axes, model in zip(figure.subplots(1, len(models), squeeze=False)[0], models, strict=True):
        for engine, colour in COLOURS.items():
            own = [entry for entry in entries if (entry.model, entry.engine) == (model, engine)]
            points = [(max(results[entry.name]["kl"][0], 0), np.median(results[entry.name]["decode"])) for entry in own]
            if points:
                axes.plot(*zip(*points, strict=True), "o-", color=colour, label=engine, linewidth=1)
            offset = {"kvport": (-6, 7), "genai": (8, -5), "llama.cpp": (6, -12)}[engine]
            for entry, point in zip(own, points, strict=True):
                if entry.precision not in ("fp32", "F32"):
                    axes.annotate(entry.precision, point, offset, textcoords="offset points", color=colour, size=9)
        axes.set_xscale("symlog", linthresh=1e-3, linscale=0.5)
        axes.set(
            title=model.rpartition("/")[2], xlabel="KL from the original (0 is float32)", ylabel="Decode, tokens/s"
        )
        axes.set(xlim=(-2e-4, 2.5), ylim=(0, axes.get_ylim()[1] * 1.1))
        axes.grid(alpha=0.25)
        axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)
