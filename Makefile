PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

# ONNX Runtime, which the tests and benchmarks also import, uploads telemetry by default.
export ORT_DISABLE_TELEMETRY := 1
# One interpreter for maturin and cargo, so that neither rebuilds what the other built.
export PYO3_PYTHON := $(abspath $(BIN)/python)

.PHONY: demo test lint format bench develop

demo: develop $(VENV)/demo.installed
	$(BIN)/python examples/digits.py

test: lint develop
	cargo build --locked --release -p qnn-shim -p nnapi-sim -p nnrt-sim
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

bench: develop $(VENV)/bench.installed
	cargo build --locked --release -p qnn-shim -p nnapi-sim -p nnrt-sim
	PYTHONPATH=tests $(BIN)/python benches/run.py $(ARGS)

develop: $(VENV)/build.installed
	VIRTUAL_ENV=$(abspath $(VENV)) $(BIN)/maturin develop --locked --release

# A dependency group of pyproject.toml.
$(VENV)/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	$(BIN)/python -m pip install --quiet --group $*
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
