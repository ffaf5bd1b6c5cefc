PYTHON ?= python3
BIN := .venv/bin
export ORT_DISABLE_TELEMETRY := 1

.PHONY: setup demo lint check test platforms platform-files windows arm64 webgpu oldest newest openvino cuda-stand-in gpu

KERNELS := runtime/kvport/kernels

setup: $(KERNELS)/kernels.so

$(KERNELS)/kernels.so: .venv/installed $(wildcard $(KERNELS)/*.[ch])
	$(BIN)/python hatch_build.py

# torch's CPU build is far smaller than the default one. Try pip's own sources for it, then PyTorch's index.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "torch==2.13.0+cpu" \
		|| $(BIN)/pip install --quiet --retries 1 --timeout 15 --index-url https://download.pytorch.org/whl/cpu "torch==2.13.0" \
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

# Other platforms and versions, which `make test` leaves out. docs/portability.md lists the programs that they need.
export WORK ?= $(CURDIR)/build/platforms
PARITY = platforms/parity.py $(WORK)/files

platforms: windows arm64 webgpu openvino cuda-stand-in oldest newest

platform-files: setup
	rm -f "$(WORK)"/files/*.onnx
	$(BIN)/python platforms/files.py $(WORK)/files

windows: platform-files
	platforms/windows.sh $(PARITY) --kernels
	platforms/windows.sh platforms/windows_checks.py $(WORK)/files

arm64: platform-files
	platforms/arm64.sh $(PARITY) --kernels

webgpu: platform-files
	platforms/webgpu.sh $(PARITY) --provider webgpu --may-refuse

# These use each library whose floor is older than what `make test` runs on, and none of them needs transformers.
FLOOR_TESTS := tests/cli/test_charts.py tests/cli/test_run.py tests/models/checkpoints tests/models/test_hub.py \
	tests/runtime/server/test_markdown.py tests/runtime/server/test_access.py tests/runtime/test_settings.py \
	tests/runtime/text/test_constraint.py tests/exporter/capture tests/models/user_code/test_scripts.py
# These tiny files are exported again, by the oldest torch.
FLOOR_FILES := convolution lstm cell-loop delta-rule running-sum

oldest: platform-files
	platforms/versions.sh oldest $(PARITY) --kernels --may-refuse
	rm -rf "$(WORK)"/files-oldest
	platforms/versions.sh oldest platforms/files.py $(WORK)/files-oldest $(FLOOR_FILES)
	platforms/versions.sh oldest -m pytest --disable-plugin-autoload -p timeout $(FLOOR_TESTS) -m "not slow and not hub"

newest: platform-files
	platforms/versions.sh newest $(PARITY) --kernels

openvino: platform-files
	platforms/gpu.sh openvino $(PARITY) --provider openvino --may-refuse

# The real CUDA provider over stand-in libraries. It needs no GPU, and checks placement and copies but no value.
cuda-stand-in: platform-files
	rm -f "$(WORK)"/files-cuda/*.onnx
	$(BIN)/python platforms/files.py $(WORK)/files-cuda --cuda
	platforms/cuda.sh platforms/cuda_check.py $(WORK)/files-cuda $(WORK)/files

# Parity and speed on a real GPU: see docs/gpu.md.
PROVIDER ?= cuda
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct

gpu: setup
	rm -f "$(WORK)"/gpu-$(PROVIDER)/*/*.onnx
	platforms/gpu.sh $(PROVIDER) platforms/gpu.py $(PROVIDER) $(WORK)/gpu-$(PROVIDER) --model $(MODEL) --files $(FILES)
