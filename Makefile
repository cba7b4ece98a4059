PYTHON ?= python3
BIN := .venv/bin
MINIMUM ?= .venv-minimum

.PHONY: run test test-minimum lint docs gallery benchmark

run: .venv/.has-all
	$(BIN)/python simulate.py

test: .venv/.has-dev
	$(BIN)/python -m pytest -q -n auto
	$(BIN)/python -m pytest -q -n auto --second-device tests

# The tests on the oldest versions that pyproject.toml allows. TORCH=2.13.0 takes another torch than the oldest.
test-minimum:
	$(PYTHON) -m venv $(MINIMUM)
	grep -oE '[A-Za-z0-9_-]+>=[0-9.]+' pyproject.toml \
		| sed -e 's/>=/==/' $(if $(TORCH),-e 's/^torch==.*/torch==$(TORCH)/') > $(MINIMUM)/constraints.txt
	$(MINIMUM)/bin/python -m pip install -q -c $(MINIMUM)/constraints.txt -e ".[test]"
	$(MINIMUM)/bin/python -m pytest -q $(or $(TESTS),-n auto)

lint: .venv/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The site, in build/site. A broken link is an error.
docs: .venv/.has-dev
	$(BIN)/python docs/stage.py
	$(BIN)/zensical build --strict --clean

gallery: .venv/.has-all
	cd docs/images && for script in ../../examples/*.py; do ../../$(BIN)/python $$script || exit 1; done

benchmark: .venv/.has-benchmarks
	$(BIN)/python -m benchmarks

# One stamp for each extra of pyproject.toml.
.venv/.has-%: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[$*]"
	touch $@
