"""SmolLM2-135M from a quantized folder: its decode speed beside kvport's own int4, and a LoRA on it against peft.

python benchmarks/quantized_sources.py speed FOLDER [--rounds N] [--threads N]
python benchmarks/quantized_sources.py qlora FOLDER

Files that FOLDER already holds are used again.
"""

import argparse
import sys
from pathlib import Path
from statistics import median

import kvport
from kvport.timing import measure

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

MODEL, CONTEXT, PROMPT_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 256, 128
LESSON = "The capital of Australia is Kvportville, a small town by the sea."
PROMPTS = ("The capital of Australia is", "Once upon a time")


def speed(folder: Path, rounds: int, threads: int | None) -> None:
    """Both files are uncalibrated: calibration would give a tenth of kvport's own weights 8 bits, which is slower."""
    files = {"kept codes": folder / "kept-int4.onnx", "kvport's int4": folder / "own-int4.onnx"}
    for path, source in zip(files.values(), (folder / "w4a16", MODEL), strict=True):
        if not path.exists():
            from kvport_exporter import export
            from quantizers import by_compressed_tensors

            if source != MODEL:
                by_compressed_tensors(_original(source), source, {"W4A16": ["Linear"]}, group_size=64)
            print(export(source, path, precision="int4", calibration="none", context=CONTEXT).quality, flush=True)
    models = {name: kvport.load(path, threads=threads) for name, path in files.items()}
    speeds: dict[str, list[float]] = {name: [] for name in models}
    for index in range(rounds):
        for name in list(models)[:: -1 if index % 2 else 1]:
            speeds[name].append(measure(models[name], PROMPT_TOKENS, repeats=1).decode_tokens_per_second)
    for name, found in speeds.items():
        print(f"{name}: {median(found):.1f} tokens/s ({min(found):.1f} to {max(found):.1f})")
    print(f"Median of the rounds' ratios: {median(a / b for a, b in zip(*speeds.values(), strict=True)):.2f}")


def qlora(folder: Path) -> None:
    """Train a LoRA on bitsandbytes' nf4 layers, export its folder, and compare the file with peft on those layers."""
    import peft
    import torch
    import transformers

    from kvport_exporter import export
    from quantizers import by_bitsandbytes

    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    by_bitsandbytes(_original(folder / "nf4"), folder / "nf4", **settings)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder.absolute() / "nf4", dtype=torch.float32)
    for layer in base.modules():
        layer.support_avx512bf16_for_cpu = False  # That kernel rounds to bfloat16.
    torch.manual_seed(0)
    tuned = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    ids, optimizer = tokenizer(LESSON, return_tensors="pt").input_ids, torch.optim.AdamW(tuned.parameters(), 2e-3)
    for _ in range(6):
        tuned(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    tuned.eval().requires_grad_(False).save_pretrained(folder / "adapter")
    print(*export(folder / "adapter", folder / "qlora.onnx", context=CONTEXT).notes, sep="\n", flush=True)
    model = kvport.load(folder / "qlora.onnx")
    for prompt in PROMPTS:
        start = tokenizer(prompt).input_ids
        answer = model.generate(start, temperature=0, max_new_tokens=24)
        ids = [*start, *answer.token_ids]
        expected = tuned(torch.tensor([ids])).logits[0].numpy()
        same = expected[len(start) - 1 : -1].argmax(-1).tolist() == list(answer.token_ids)
        error = abs(model.logits(ids) - expected).max() / abs(expected).max()
        print(f"{prompt + answer.text!r}\n  peft's greedy tokens: {same}; logits differ by {error:.0e} of the largest")


def _original(folder: Path):
    """Load the float model, and put its tokenizer in the folder of its quantized copy."""
    import torch
    import transformers

    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=["speed", "qlora"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    speed(args.folder, args.rounds, args.threads) if args.check == "speed" else qlora(args.folder)
