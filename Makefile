PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint benchmark

run: .venv/.has-all
	$(BIN)/python simulate.py

test: .venv/.has-dev
	$(BIN)/python -m pytest -q -n auto
	$(BIN)/python -m pytest -q -n auto --second-device tests

lint: .venv/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/.has-benchmarks
	$(BIN)/python -m benchmarks

# One stamp for each extra of pyproject.toml.
.venv/.has-%: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[$*]"
	touch $@
