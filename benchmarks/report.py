"""The benchmark's results as Markdown tables and a chart."""

from importlib.metadata import version
from pathlib import Path

import numpy as np
from artifacts import Entry
from measuring import Results
from tables import Figure, Table

COLOURS = {"kvport": "#0b6bcb", "genai": "#c2410c", "llama.cpp": "#4d7c0f"}
_VECTOR_INSTRUCTIONS = {"avx2", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "amx_int8", "asimddp", "i8mm"}
_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_COLUMNS = {
    "KL": ("kl", ".4f"),
    "File MiB": ("mib", ",.0f"),
    "Peak MiB": ("peak_mib", ",.0f"),
    "Export s": ("make_seconds", ".0f"),
    "Export MiB": ("make_peak_mib", ",.0f"),
}


def spread(values: list[float] | np.ndarray, digits: int = 0) -> str:
    low, middle, high = (f"{value:,.{digits}f}" for value in np.percentile(values, [25, 50, 75]))
    return f"{middle} ({low}–{high})" if len(values) > 1 else middle


def print_markdown(header: list[str], rows: list[list[str]]) -> None:
    if rows:
        print("", *(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]), sep="\n", flush=True)


def print_machine() -> None:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    cpu = {name.strip(): value.strip() for name, _, value in lines}
    vectors = sorted(_VECTOR_INSTRUCTIONS.intersection(cpu.get("flags", cpu.get("Features", "")).split()))
    model = f"{cpu.get('model name')} (family {cpu.get('cpu family')}, model {cpu.get('model')})"
    packages = ", ".join(f"{name} {version(name)}" for name in ("onnxruntime", "onnxruntime-genai", "torch"))
    pages = _HUGE_PAGES.read_text().partition("[")[2].partition("]")[0] if _HUGE_PAGES.exists() else "never"
    print(f"{model} with {', '.join(vectors)}; huge pages: {pages}; {packages}. Medians, with their quartiles.")


def print_table(name: str, table: Table, results: Results) -> None:
    print(f"\n### {name}\n\nMemory reads at {np.median(results.bandwidth or [0]) / 1e9:.1f} GB/s.")
    _absolute([entry for entry in table.entries if "decode" in results.of(entry)], results)
    for title, quantity in {"First token s": "first_token", "Export s": "remake_seconds"}.items():
        timed = {entry.label: results.of(entry).get(quantity) for entry in table.files}
        print_markdown(["", title], [[label, spread(times, 2)] for label, times in timed.items() if times])
    print_markdown(["", "Ratio"], [row for figure in table.figures if (row := _ratio(figure, results))])
    for entry, reason in results.left_out.items():
        print(f"\nLeft out: {entry}. {reason.splitlines()[-1][:300]}")


def _absolute(entries: list[Entry], results: Results) -> None:
    columns = {title: how for title, how in _COLUMNS.items() if any(how[0] in results.of(one) for one in entries)}
    one_model = len({entry.model for entry in entries}) == 1
    rows = []
    for entry in entries:
        found = results.of(entry)
        cells = [format(abs(np.median(found[key])), style) if key in found else "" for key, style in columns.values()]
        rates = spread(found["prompt"]), spread(found["decode"], 1)
        rows.append([entry.label if one_model else entry.name, *rates, *cells])
    print_markdown(["", "Prompt tokens/s", "Decode tokens/s", *columns], rows)


def _ratio(figure: Figure, results: Results) -> list[str] | None:
    """Taken within each round."""
    above = results.of(figure.entry).get(figure.quantity)
    others = {one: results.of(one).get(figure.over or figure.quantity) for one in figure.peers or [figure.entry]}
    measured = {one: values for one, values in others.items() if values}
    if not above or not measured:
        return None
    peer = max(measured, key=lambda one: float(np.median(measured[one])))
    ratios = [ours / theirs for ours, theirs in zip(above, measured[peer], strict=False)]
    return [f"{figure.label} ({peer.engine})" if len(figure.peers) > 1 else figure.label, spread(ratios, 2)]


def draw_chart(measured: dict[str, tuple[Table, Results]], path: Path) -> None:
    from matplotlib.figure import Figure as Picture

    picture = Picture(figsize=(6 * len(measured), 4), layout="constrained")
    for axes, (table, results) in zip(
        picture.subplots(1, len(measured), squeeze=False)[0], measured.values(), strict=True
    ):
        for engine, colour in COLOURS.items():
            own = {one: results.of(one) for one in table.entries if one.engine == engine and "kl" in results.of(one)}
            points = sorted(
                (max(found["kl"][0], 0), np.median(found["decode"]), one.label) for one, found in own.items()
            )
            if points:
                axes.plot(*list(zip(*points, strict=True))[:2], "o-", color=colour, label=engine, linewidth=1)
            offset = {"kvport": (4, 7), "genai": (8, -5), "llama.cpp": (6, -12)}[engine]
            style = {"color": colour, "size": 8, "ha": "right" if engine == "kvport" else "left"}
            for kl, rate, label in points:
                if kl > 1e-4:
                    text = label.partition(" ")[2].replace("int4 --target-kl", "target")
                    axes.annotate(text, (kl, rate), offset, textcoords="offset points", **style)
        axes.set_xscale("symlog", linthresh=1e-3, linscale=0.5)
        title = table.entries[0].model.rpartition("/")[2]
        axes.set(title=title, xlabel="KL from the original (0 is float32)", ylabel="Decode, tokens/s")
        axes.set(xlim=(-2e-4, 1), ylim=(0, axes.get_ylim()[1] * 1.1))
        axes.grid(alpha=0.25)
        axes.legend(loc="lower right")
    picture.savefig(path, dpi=110)
