# Each target makes or completes the environment in .venv with pip.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet

.PHONY: demo test sweep lint bench

demo: .venv/.demo
	$(BIN)/python examples/demo.py

test: .venv/.test
	$(BIN)/pytest -n auto --maxprocesses 4 -m "not sweep"

sweep: .venv/.test
	$(BIN)/pytest -n auto --maxprocesses 4 -m sweep

lint: .venv/.test .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.test .venv/.bench
	$(BIN)/python -m benchmarks $(ARGS)

.venv/.base: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) "pip>=25.1"
	$(PIP) torch==2.13.0
	$(PIP) --editable .
	touch $@

# LibreYOLO judges what we write. Its own dependencies are not needed for that, and would replace torch.
.venv/.test: .venv/.base
	$(PIP) --editable ".[s3,plot]" --group test
	$(PIP) --no-deps libreyolo==1.6.0
	touch $@

.venv/.%: .venv/.base
	$(PIP) --group $*
	touch $@
