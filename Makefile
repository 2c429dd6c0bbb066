PYTHON ?= python3.14
VENV := .venv
BIN := $(VENV)/bin

# ONNX Runtime, which the tests and benchmarks also import, uploads telemetry by default.
export ORT_DISABLE_TELEMETRY := 1
# One interpreter for maturin and cargo, so that neither rebuilds what the other built.
export PYO3_PYTHON := $(abspath $(BIN)/python)

.PHONY: demo test lint format bench soak fuzz valgrind cross installs operators drivers develop

demo: develop $(VENV)/demo.installed
	$(BIN)/python examples/digits.py model.onnx

test: lint develop drivers
	cargo test --locked
	$(BIN)/pytest

lint: $(VENV)/test.installed
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

format: $(VENV)/test.installed
	cargo fmt --all
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

bench: develop drivers $(VENV)/bench.installed
	PYTHONPATH=tests $(BIN)/python benches/run.py $(ARGS)

# The long forms of two suites.
soak: develop drivers $(VENV)/test.installed
	$(BIN)/pytest -s --timeout 0 --long tests/test_soak.py tests/test_exit.py tests/test_process.py

FUZZ_SECONDS ?= 600
fuzz: $(VENV)/test.installed
	cargo install --locked --root target/tools cargo-fuzz
	PYTHONPATH=tests $(BIN)/python fuzz/seed.py
	for target in onnx tflite nnapi sealed; do \
	    target/tools/bin/cargo-fuzz run --sanitizer none --release --debug-assertions $$target -- \
	        -max_total_time=$(FUZZ_SECONDS) -max_len=8192 -timeout=5 -malloc_limit_mb=300 || exit; \
	done

valgrind: develop drivers $(VENV)/test.installed
	PYTHONMALLOC=malloc valgrind --error-exitcode=1 --undef-value-errors=no \
	    --suppressions=tests/valgrind.supp \
	    $(BIN)/python -m pytest --timeout 0 tests/test_backends.py

# Each needs its standard library: `rustup target add TARGET`. On OpenHarmony, one lint misfires.
TARGETS := aarch64-linux-android aarch64-pc-windows-msvc aarch64-unknown-linux-gnu \
    aarch64-unknown-linux-ohos
cross: $(BIN)/python
	cargo clippy --locked --features python $(TARGETS:%=--target %) $(CARGO_FLAGS) -- \
	    -D warnings -A clippy::missing_const_for_thread_local

# Each interpreter of PYTHONS installs a wheel, an sdist and the last commit.
PYTHONS ?= $(PYTHON)
installs: $(VENV)/build.installed
	tests/installs.sh $(PYTHONS)

operators: develop drivers $(VENV)/test.installed
	PYTHONPATH=tests $(BIN)/python -m support.operator_table

drivers:
	cargo build --locked --release -p qnn-shim -p nnapi-sim -p nnrt-sim

develop: $(VENV)/build.installed
	VIRTUAL_ENV=$(abspath $(VENV)) $(BIN)/maturin develop --locked --release

# A dependency group of pyproject.toml.
$(VENV)/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --group $*
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
