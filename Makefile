PYTHON ?= python3
VENV ?= .venv
INPUT ?= README.md docs/*.md
BIN := $(VENV)/bin

# Without cached bytecode, each of the many processes that the tests start would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench notebooks

demo: $(VENV)/.has-core
	@$(BIN)/python examples/top_words.py $(INPUT)

test: lint
	$(BIN)/pytest -q -n 3 --dist loadgroup

lint: $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.headline $(ARGS)

notebooks: $(VENV)/.has-test
	$(BIN)/python examples/notebooks/refresh.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	@touch $@

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q --no-compile -e '.[$*]'
	@touch $@
