name: Test and build

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    env:
      OMP_NUM_THREADS: 1
      ORT_DISABLE_TELEMETRY: 1
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install
        run: |
          pip install "torch==2.13.0" --index-url https://download.pytorch.org/whl/cpu
          pip install --editable ".[export,quantized,serve,charts,ray,dev]"
      - name: Lint
        if: runner.os == 'Linux'
        run: ruff check . && ruff format --check . && mypy && lint-imports
      - name: Test
        # With CI set, the browser tests fail where Chromium is missing. Only the Linux image has it.
        run: |
          [ "$RUNNER_OS" = Linux ] || unset CI
          pytest --numprocesses logical --dist worksteal

  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-22.04, ubuntu-22.04-arm, windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Build
        run: pip wheel --no-deps --wheel-dir dist .
      - name: Check that the installed wheel loads its kernels and runs a file
        run: |
          pip install dist/*.whl
          python -c "import sys, kvport.kernels; sys.exit(not kvport.kernels.instruction_set())"
          kvport check tests/data/formats/version-3.onnx
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
          path: dist/*.whl
