PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
RAPIDS_VENV ?= .venv-rapids
RAPIDS := $(RAPIDS_VENV)/bin
TOOLS ?= $(abspath .venv-tools)
AZURITE := $(TOOLS)/azurite/node_modules/.bin
NODE_RUNTIME := $(TOOLS)/onnx/node_modules/onnxruntime-node
ROWS ?= 10000000
ENGINE ?= cpu
# The machine that `make gpu-wheels` downloads for, and the folder that it fills.
GPU_PYTHON ?= 3.12
GPU_CUDA ?= 13
GPU_ARCH ?= x86_64
WHEELS ?= wheels
PARALLEL ?= -n auto --maxprocesses 4 --dist loadfile

export AWS_EC2_METADATA_DISABLED := true
# Packages are compiled as they are first imported, and many tests start processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-system test-rapids test-gpu gpu-wheels lint bench bench-loader bench-scale bench-serving

demo: $(VENV)/.has-test
	test -d examples/data || $(BIN)/python benchmarks/make_data.py examples/data 500000 --files 4 --kinds tsv
	$(BIN)/gpu-etl submit examples/criteo.yaml --overwrite
	$(BIN)/gpu-etl verify examples/out

test: $(VENV)/.has-test
	$(BIN)/pytest -q $(PARALLEL)

# It needs Chromium.
test-slow: $(VENV)/.has-test $(VENV)/.has-bench $(VENV)/.has-torchrec $(VENV)/.has-notebooks
	$(BIN)/pytest -q $(PARALLEL) --dist load -m slow

# It needs Linux, with unshare, ip, openssl, micromamba and npm; and root, or else user namespaces.
test-system: $(VENV)/.has-test $(VENV)/.has-s3 $(VENV)/.has-azure $(TOOLS)/.installed $(AZURITE)/azurite-blob \
		$(NODE_RUNTIME)
	GPU_ETL_TOOLS=$(TOOLS) PATH="$$PATH:$(TOOLS)/bin:$(AZURITE)" $(BIN)/pytest -q $(PARALLEL) -m system tests/system

# The core suite on the versions that RAPIDS pins, with each GPU call bound against the real library. Full coverage
# of the GPU engine shows that no call was missed. A test that runs on each engine runs here on the stand-in alone.
# So as not to repeat what neither the engine nor those versions bear on, it leaves out some long files.
UNAFFECTED = job/test_resume job/test_forecast runtime/test_plans io/test_stores test_samples
test-rapids: $(RAPIDS_VENV)/.installed
	$(RAPIDS)/pytest -q $(PARALLEL) --cov -m 'not slow and not gpu and not system and not cpu_twin' \
		$(foreach name,$(UNAFFECTED),--ignore tests/$(name).py)
	$(RAPIDS)/mypy --python-version 3.12 --cache-dir $(RAPIDS_VENV)/mypy gpu_etl/engines/gpu

test-gpu: $(RAPIDS_VENV)/.installed
	$(RAPIDS)/pytest -q -rs -m gpu

# pip matches a platform's name exactly, so each that these packages are built for is named.
PLATFORMS = manylinux2014 manylinux_2_17 manylinux_2_24 manylinux_2_26 manylinux_2_27 manylinux_2_28
DOWNLOAD = $(BIN)/python -m pip download -q --only-binary :all: --python-version $(GPU_PYTHON) \
	$(foreach platform,$(PLATFORMS),--platform $(platform)_$(GPU_ARCH))

# What deploy/offline/selftest.sh installs: `pinned`, and `common` unless it has been left behind.
gpu-wheels: | $(BIN)/python
	rm -rf $(WHEELS)/pinned $(WHEELS)/common
	$(DOWNLOAD) -d $(WHEELS)/pinned --no-deps -r deploy/offline/pinned.txt \
		'rmm-cu$(GPU_CUDA)==26.10.*' 'librmm-cu$(GPU_CUDA)==26.10.*'
	$(DOWNLOAD) -d $(WHEELS)/common -c deploy/offline/pinned.txt . numba-cuda 'cuda-bindings==$(GPU_CUDA).*'

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-bench
	$(BIN)/python benchmarks/speed.py --rows $(ROWS) --engine $(ENGINE)

bench-loader: $(VENV)/.has-torch
	$(BIN)/python benchmarks/loader.py

bench-scale: $(VENV)/.has-bench
	$(BIN)/python benchmarks/scale.py

bench-serving: $(VENV)/.has-bench
	$(BIN)/python benchmarks/serving.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(RAPIDS_VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(RAPIDS_VENV)
	$(RAPIDS)/python -m pip install -q --no-compile -e '.[gpu,test,lint]'
	touch $@

# A Kubernetes API server, an S3 server, and the Dask operator's definitions of its resources.
$(TOOLS)/.installed: | $(BIN)/python
	micromamba create -q -y -p $(TOOLS) -c conda-forge kubernetes-server kubernetes-client etcd seaweedfs
	$(BIN)/python -m pip install -q --no-deps --target $(TOOLS)/operator dask-kubernetes==2026.3.0
	touch $@

# Microsoft's emulator of Azure Storage. Later versions need Node.js 21.
$(AZURITE)/azurite-blob: | $(TOOLS)/.installed
	npm install --silent --no-audit --no-fund --prefix $(TOOLS)/azurite azurite@3.35.0

# ONNX Runtime for Node.js. The package holds its CPU build, and its script would only fetch the one for CUDA.
$(NODE_RUNTIME): | $(TOOLS)/.installed
	npm install --silent --no-audit --no-fund --ignore-scripts --prefix $(TOOLS)/onnx onnxruntime-node@1.31.1

# TorchRec on the CPU. Its own requirements would bring FBGEMM's build for CUDA, so they are named here.
$(VENV)/.has-torchrec: $(VENV)/.has-torch
	$(BIN)/python -m pip install -q --no-compile -c constraints.txt iopath pyre-extensions tensordict torchmetrics tqdm
	$(BIN)/python -m pip install -q --no-compile -c constraints.txt --no-deps torchrec fbgemm-gpu-cpu
	touch $@

# The package with one of its extras, at the versions in constraints.txt.
$(VENV)/.has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q --no-compile -c constraints.txt -e '.[$*]'
	touch $@
