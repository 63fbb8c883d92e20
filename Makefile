PYTHON ?= python3
BIN := .venv/bin
NPM := cd web && PATH="$(CURDIR)/$(BIN):$$PATH" npm
# JAX and MindSpore start threads that slow other tests and make a fork unsafe, so theirs run apart.
APART := tests/runtimes/frameworks

.PHONY: demo test quick bench lint page

demo: .venv/installed
	@$(BIN)/python examples/demo.py build/demo

test: page
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist loadfile --durations 15 -rfEs tests/$(AREA) --ignore $(APART)
	$(if $(filter-out runtimes,$(AREA)),,OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist loadfile -rfEs $(APART))

quick: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 -m "not slow" tests/$(AREA) --ignore $(APART)

bench: page
	$(BIN)/python benchmarks/everything.py $(ONLY)

lint: web/node_modules/.package-lock.json
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(NPM) run --silent check

page: web/node_modules/.package-lock.json
	$(NPM) run --silent build

web/node_modules/.package-lock.json: web/package-lock.json | .venv/installed
	$(NPM) ci --ignore-scripts --no-audit --no-fund

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	@touch $@
