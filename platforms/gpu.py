"""Check each kind of file on a real GPU, and print kvport's speed there beside onnxruntime-genai's and torch's.

    platforms/gpu.sh PROVIDER platforms/gpu.py PROVIDER FOLDER [--model MODEL] [--files NAME...]

`make gpu` runs this. It keeps what it exports in FOLDER, and exits with 1 unless every file gives the CPU's results.
"""

import argparse
import multiprocessing
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import kvport

PROMPT_TOKENS, NEW_TOKENS, REPEATS = 512, 128, 3

Engine = Callable[[list[int], int], Iterator[int]]
"""Yields so many greedy tokens after a prompt, past any end token."""


def kvport_engine(source: Path, folder: Path, provider: str, precision: str) -> Engine:
    path = folder / f"kvport-{precision}.onnx"
    if not path.exists():
        from kvport_exporter import export

        # Calibration changes the weights' values and not their speed.
        quantization = {"calibration": "none", "max_kl": 10} if precision.startswith("int") else {}
        export(source, path, device="cuda", precision=precision, **quantization)
    model = kvport.load(path, provider=provider)

    def tokens(prompt: list[int], count: int) -> Iterator[int]:
        events = model.events([prompt], max_new_tokens=count, temperature=0, ignore_eos=True, speculate=False)
        return (event.token_id for event in events if event.token_id is not None)

    return tokens


def genai_engine(source: Path, folder: Path, provider: str, precision: str) -> Engine:
    import onnxruntime_genai as genai

    path = folder / f"genai-{provider}-{precision}"
    if not (path / "genai_config.json").exists():
        flags = ["-i", source, "-o", path, "-p", precision, "-e", provider, "-c", folder / "genai-cache"]
        built = subprocess.run([sys.executable, "-m", "onnxruntime_genai.models.builder", *flags], capture_output=True)
        if built.returncode:
            raise RuntimeError(built.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    if provider == "webgpu":
        import onnxruntime_ep_webgpu as plugin

        genai.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())
    model = genai.Model(str(path))

    def tokens(prompt: list[int], count: int) -> Iterator[int]:
        parameters, length = genai.GeneratorParams(model), len(prompt) + count + 1
        parameters.set_search_options(do_sample=False, max_length=length, min_length=length)
        generator = genai.Generator(model, parameters)
        generator.append_tokens(prompt)
        for _ in range(count):
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    return tokens


def torch_engine(source: Path, folder: Path, provider: str, precision: str) -> Engine:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    device, dtype = "cuda" if provider == "cuda" else "cpu", torch.float16 if precision == "fp16" else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype).to(device)

    def tokens(prompt: list[int], count: int) -> Iterator[int]:
        new, cache = torch.tensor([prompt], device=device), None
        for _ in range(count):
            output = model(new, cache=cache, use_cache=True, logits_to_keep=1)
            new, cache = output.logits[:, -1:].argmax(-1), output.past_key_values
            yield int(new)

    return tokens


def measure(open_engine: Callable[..., Engine], arguments: tuple[object, ...], vocabulary: int, context: int) -> str:
    """Return the best prefill and decode speeds of a few runs. Each has a new prompt, so that no prefix is reused."""
    engine = open_engine(*arguments)
    length, count = min(PROMPT_TOKENS, context // 2), min(NEW_TOKENS, context // 4)
    speeds = []
    for seed in range(1 + REPEATS):
        prompt = np.random.default_rng(seed).integers(vocabulary, size=length).tolist()
        start = time.perf_counter()
        first, *_, last = (time.perf_counter() for _ in engine(prompt, count))
        speeds.append((length / (first - start), (count - 1) / (last - first)))
    prefill, decode = np.max(speeds[1:], axis=0)  # The first run compiles and tunes kernels.
    return f"{prefill:12,.0f}{decode:12,.0f}"


def print_speeds(model: str, folder: Path, provider: str) -> None:
    """Run each engine in a process of its own, with the GPU to itself. One that fails gets its error as its row."""
    import huggingface_hub
    import transformers

    source = Path(model)
    if not source.is_dir():
        source = Path(huggingface_hub.snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt"]))
    config = transformers.AutoConfig.from_pretrained(source)
    folder = folder / Path(model).resolve().name
    folder.mkdir(parents=True, exist_ok=True)
    rows = [("kvport", kvport_engine, precision) for precision in ("fp16", "int8", "int4", "fp32")]
    rows += [("genai", genai_engine, precision) for precision in ("fp16", "int4")]
    rows.append(("torch", torch_engine, "fp16") if provider == "cuda" else ("torch on the CPU", torch_engine, "fp32"))
    print(f"\nTokens a second for {model}\n{'':24}{'prefill':>12}{'decode':>12}")
    for name, open_engine, precision in rows:
        arguments = source, folder, provider, precision
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            job = pool.submit(measure, open_engine, arguments, config.vocab_size, config.max_position_embeddings)
            print(f"{f'{name}, {precision}':24}{job.exception() or job.result()}", flush=True)


def main() -> int:
    import files  # It imports torch, which the processes that only time kvport should not have.
    import parity

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("provider", choices=["cuda", "webgpu"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--files", nargs="*", choices=files.FILES, metavar="NAME", help="check only these of files.py")
    args = parser.parse_args()
    paths = files.export_missing(args.folder / "files", args.files or [*files.FOR_CUDA, *files.FOR_CPU])
    print(f"\nLogits and text on {args.provider}, against the CPU's")
    passed = sum(parity.report(path, path.stem, may_refuse=False, provider=args.provider) for path in paths)
    if passed:
        print_speeds(args.model, args.folder, args.provider)
    print(f"\n{passed} of {len(paths)} files give the CPU's results on {args.provider}.")
    return int(passed < len(paths))


if __name__ == "__main__":
    sys.exit(main())
