PYTHON ?= python3
BIN := .venv/bin
NPM := cd web && PATH="$(CURDIR)/$(BIN):$$PATH" npm
# JAX and MindSpore start threads that slow other tests and make a fork unsafe, so theirs run apart.
APART := tests/runtimes/frameworks
SLOWER := $(addprefix tests/runtimes/test_,openvino.py litert.py llama_cpp.py gguf_types.py exports_in_parts.py)
SLOWER += tests/manual/test_commands.py::test_the_guide_on_gguf
# These wait for compilers, training jobs and servers. `make test` runs them only in their own AREA.
LONG := tests/diagnosis/test_compiled.py tests/runtimes/test_sharded.py tests/viewer/notebooks tests/base/buckets
LONG += tests/drift/test_frameworks.py tests/drift/test_unchanged_jobs.py tests/viewer/dashboard
DOWNLOADING := tests/manual/test_commands.py::test_a_guide_on_pretrained_models
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist loadfile -rfEs
# Without bytecode, each of the tests' many processes would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test runtimes quick bench lint page

demo: .venv/demo
	@$(BIN)/python examples/demo.py build/demo

# With only skipped files, pytest exits with 5.
test: page
	$(PYTEST) --durations 15 tests/$(AREA) --ignore=$(APART) \
		$(if $(AREA),,$(addprefix --ignore=,$(LONG)) --deselect=$(DOWNLOADING))
	$(if $(filter-out runtimes,$(AREA)),,$(PYTEST) $(APART) || [ $$? = 5 ])

runtimes: page .venv/runtimes
	TEST_REAL_GGUF=1 $(PYTEST) $(SLOWER) $(LONG) $(DOWNLOADING)
	$(PYTEST) $(APART)

quick: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 -m "not slow" tests/$(AREA) --ignore $(APART)

bench: page .venv/runtimes
	PATH="$$PATH:$(CURDIR)/build/llama-9222/bin" $(BIN)/python benchmarks/everything.py $(ONLY)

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
	@touch $@ .venv/demo

.venv/runtimes: .venv/installed tools/install_runtimes.sh
	tools/install_runtimes.sh
	@touch $@

.venv/demo: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable . torch==2.13.0 onnxscript
	@touch $@
