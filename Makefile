PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
RAPIDS_VENV ?= .venv-rapids
RAPIDS := $(RAPIDS_VENV)/bin
ROWS ?= 10000000

export AWS_EC2_METADATA_DISABLED := true

.PHONY: demo test test-slow test-rapids test-gpu lint bench bench-scale

demo: $(VENV)/.has-test
	test -d examples/data || $(BIN)/python benchmarks/make_data.py examples/data 500000 --files 4 --kinds tsv
	$(BIN)/gpu-etl submit examples/criteo.yaml --overwrite
	$(BIN)/gpu-etl verify examples/out

test: $(VENV)/.has-test
	$(BIN)/pytest -q

test-slow: $(VENV)/.has-test $(VENV)/.has-bench
	$(BIN)/pytest -q -m slow

# The core suite on the versions that RAPIDS pins, with each GPU call bound against the real library. Full coverage
# of the GPU engine shows that no call was missed.
test-rapids: $(RAPIDS_VENV)/.installed
	$(RAPIDS)/coverage run -m pytest -q -m 'not slow and not gpu'
	$(RAPIDS)/coverage report
	$(RAPIDS)/mypy --python-version 3.12 --cache-dir $(RAPIDS_VENV)/mypy gpu_etl/engines/gpu

test-gpu: $(RAPIDS_VENV)/.installed
	$(RAPIDS)/pytest -q -rs -m gpu

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-bench
	$(BIN)/python benchmarks/criteo.py --rows $(ROWS)

bench-scale: $(VENV)/.has-bench
	$(BIN)/python benchmarks/scale.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(RAPIDS_VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(RAPIDS_VENV)
	$(RAPIDS)/python -m pip install -q -e '.[gpu,test,lint]'
	touch $@

# The package with one of its extras, at the versions in constraints.txt.
$(VENV)/.has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e '.[$*]'
	touch $@
