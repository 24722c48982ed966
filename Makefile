PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Compiling all of torch takes minutes, so Python compiles and caches only what it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test bench notebooks docs

demo: $(VENV)/examples.installed
	OMP_NUM_THREADS=1 $(BIN)/python examples/demo.py

test: $(VENV)/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 $(ARGS)

bench: $(VENV)/bench.installed
	$(BIN)/python -m benchmarks $(ARGS)

notebooks: $(VENV)/test.installed
	PATH="$(abspath $(BIN)):$$PATH" jupyter execute --inplace notebooks/*.ipynb

docs: $(VENV)/docs.installed
	$(BIN)/sphinx-build --fail-on-warning --fresh-env --conf-dir docs . build/docs

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/examples.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --no-compile --editable ".[examples]"
	touch $@

$(VENV)/bench.installed $(VENV)/docs.installed $(VENV)/test.installed: $(VENV)/%.installed: $(VENV)/examples.installed
	$(BIN)/python -m pip install --no-compile --editable ".[examples,$*]"
	touch $@
