PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
ROWS ?= 10000000

export AWS_EC2_METADATA_DISABLED := true

.PHONY: demo test test-slow lint bench

demo: $(VENV)/.has-test
	test -d examples/data || $(BIN)/python benchmarks/make_data.py examples/data 500000 --files 4 --kinds tsv
	$(BIN)/gpu-etl submit examples/criteo.yaml --overwrite
	$(BIN)/gpu-etl verify examples/out

test: $(VENV)/.has-test
	$(BIN)/pytest -q

test-slow: $(VENV)/.has-test $(VENV)/.has-bench
	$(BIN)/pytest -q -m slow

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-bench
	$(BIN)/python benchmarks/criteo.py --rows $(ROWS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The package with one of its extras, at the versions in constraints.txt.
$(VENV)/.has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e '.[$*]'
	touch $@
