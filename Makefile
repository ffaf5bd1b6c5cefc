PYTHON ?= python3
BIN := .venv/bin
export ORT_DISABLE_TELEMETRY := 1

.PHONY: setup demo lint check test

KERNELS := runtime/kvport/kernels

setup: $(KERNELS)/kernels.so

$(KERNELS)/kernels.so: .venv/installed $(wildcard $(KERNELS)/*.[ch])
	$(BIN)/python hatch_build.py

# torch's CPU build is far smaller than the default one. Try pip's own sources for it, then PyTorch's index.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "torch==2.13.0+cpu" \
		|| $(BIN)/pip install --quiet --retries 1 --timeout 15 --index-url https://download.pytorch.org/whl/cpu torch \
		|| echo "No CPU build of torch was found, so the default build is installed."
	$(BIN)/pip install --quiet --editable ".[export,quantized,serve,charts,ray,dev]"
	touch $@

demo: setup
	$(BIN)/kvport export HuggingFaceTB/SmolLM2-135M-Instruct smol.onnx --precision int8
	$(BIN)/kvport run smol.onnx --prompt "Once upon a time" --max-new-tokens 100

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

QUICK := tests/exporter/capture tests/exporter/ir tests/exporter/passes tests/runtime/cache tests/runtime/decode tests/runtime/text

check: lint
	$(BIN)/pytest $(QUICK) -m "not slow and not hub"

# A worker for each core, with one thread each: most tests are too small to use more.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses logical --dist worksteal
