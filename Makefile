PYTHON ?= python3
BIN := .venv/bin
export ORT_DISABLE_TELEMETRY := 1

.PHONY: setup demo lint check test test-exporter test-rest

setup: .venv/installed

# torch's CPU build is far smaller than the default one. Try pip's own sources for it, then PyTorch's index.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "torch==2.13.0+cpu" \
		|| $(BIN)/pip install --quiet --retries 1 --timeout 15 --index-url https://download.pytorch.org/whl/cpu torch \
		|| echo "No CPU build of torch was found, so the default build is installed."
	$(BIN)/pip install --quiet --editable ".[export,serve,charts,ray,dev]"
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

# Two halves side by side, with one thread each: most tests are too small to use more.
test: lint
	OMP_NUM_THREADS=1 $(MAKE) --jobs 2 --keep-going --output-sync test-exporter test-rest

# These run with the second half, so that both take about as long.
MOVED := tests/exporter/test_transformers.py tests/exporter/test_other_runtimes.py

test-exporter: setup
	$(BIN)/pytest tests/exporter $(addprefix --ignore ,$(MOVED))

test-rest: setup
	$(BIN)/pytest --ignore tests/exporter
	$(BIN)/pytest $(MOVED)
