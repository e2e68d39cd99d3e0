# Each target makes or completes the environment in .venv.
PYTHON ?= python3
BIN := .venv/bin
# uv installs torch's several GB in seconds. Without bytecode, each new process would compile torch again.
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python
PYTEST := $(BIN)/pytest -n auto --maxprocesses 4

.PHONY: demo test sweep omegaconf lint bench

demo: .venv/.demo
	$(BIN)/python examples/demo.py

test: .venv/.test
	$(PYTEST) -m "not sweep"

sweep: .venv/.test
	$(PYTEST) --dist worksteal --timeout 1200 -m sweep $(ARGS)

# Hydra holds the tests' omegaconf at 2.3, so the newest lies in a folder of its own.
omegaconf: .venv/.test
	$(INSTALL) --no-deps --target .venv/omegaconf --group omegaconf
	PYTHONPATH=$(CURDIR)/.venv/omegaconf $(PYTEST) -m "not sweep" -k "not hydra" $$(grep -rliE 'omegaconf|from_config' tests --include='test_*.py')

lint: .venv/.test .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.test .venv/.bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/uv:
	$(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet uv

# LibreYOLO judges what we write. Its own dependencies are not needed for that, and would replace torch.
.venv/.test: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable ".[s3,plot]" --group test
	$(INSTALL) --no-deps --group judge
	touch $@

.venv/.%: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable . --group $*
	touch $@
