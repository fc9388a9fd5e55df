# Each target sets up what it needs. ARGS goes on to train.py, pytest or the benchmark.
PYTHON ?= python3
PYTHON38 ?= $(firstword $(wildcard $(HOME)/.pyenv/versions/3.8*/bin/python) python3.8)

VENV := .venv
POPLAR_VENV := .venv-poplar
BACKENDS_VENV := .venv-backends

# With the Poplar SDK enabled, its interpreter holds Graphcore's TensorFlow and Keras: use that.
ifneq ($(POPLAR_SDK_ENABLED),)
RUN := $(PYTHON)
RUN_POPLAR := $(PYTHON)
READY := sdk-packages
READY_TO_TEST := sdk-packages
POPLAR_READY := sdk-packages
else
RUN := $(VENV)/bin/python
RUN_POPLAR := $(POPLAR_VENV)/bin/python
READY := $(VENV)/.requirements
READY_TO_TEST := $(VENV)/.requirements-dev
POPLAR_READY := $(POPLAR_VENV)/.requirements
PEER_READY := $(BACKENDS_VENV)/.requirements
endif

.PHONY: train test test-slow test-poplar test-backends test-jax test-torch test-ipu
.PHONY: test-cache test-cache-poplar doctor lint benchmark sdk-packages

train: $(READY)
	$(RUN) train.py $(ARGS)

test: $(READY_TO_TEST)
	$(RUN) -m pytest -p xdist -n 2 --dist worksteal $(ARGS)

# What `test` leaves out. The benchmark's networks need the PyTorch of the backends' environment.
test-slow: export PEER_PYTHON ?= $(abspath $(BACKENDS_VENV))/bin/python
test-slow: $(READY_TO_TEST) $(PEER_READY)
	$(RUN) -m pytest -p xdist -n 2 --dist worksteal --slow -m slow $(ARGS)

test-poplar: $(POPLAR_READY)
	$(RUN_POPLAR) -m pytest -p xdist -n 2 --dist worksteal $(ARGS)

test-ipu: $(POPLAR_READY)
	$(RUN_POPLAR) -m pytest -m ipu $(ARGS)

# These compile the kernels once, where each worker of the tests would.
test-cache: $(READY_TO_TEST)
	$(RUN) -m tests.cache

test-cache-poplar: $(POPLAR_READY)
	$(RUN_POPLAR) -m tests.cache

doctor: $(READY)
	$(RUN) train.py doctor $(ARGS)

test-backends: $(BACKENDS_VENV)/.requirements
	$(MAKE) --jobs 2 --keep-going --output-sync test-jax test-torch

# The suite's main conftest.py needs the application's packages.
test-jax test-torch: $(BACKENDS_VENV)/.requirements
	KERAS_BACKEND=$(@:test-%=%) $(BACKENDS_VENV)/bin/python -m pytest \
		--confcutdir tests/compat/backends tests/compat/backends $(ARGS)

# The plugin that setuptools bundles cannot load beside the SDK's old typing-extensions.
test test-slow test-poplar test-ipu: export PYTEST_DISABLE_PLUGIN_AUTOLOAD = 1

lint: $(VENV)/.requirements-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

benchmark: $(VENV)/.requirements-benchmark
	$(VENV)/bin/python -m benchmarks.speed $(ARGS)

$(VENV)/.requirements: requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet -r requirements.txt
	touch $@

$(VENV)/.requirements-dev: $(VENV)/.requirements requirements-dev.txt
	$(VENV)/bin/python -m pip install --quiet -r requirements-dev.txt
	touch $@

$(VENV)/.requirements-benchmark: $(VENV)/.requirements
	$(VENV)/bin/python -m pip install --quiet torch==2.13.0 scikit-learn==1.9.1
	touch $@

$(POPLAR_VENV)/.requirements: requirements-poplar.txt
	$(PYTHON38) -m venv $(POPLAR_VENV)
	$(POPLAR_VENV)/bin/python -m pip install --quiet -r requirements-poplar.txt \
		tensorflow-cpu==2.6.3 keras==2.6.0
	touch $@

$(BACKENDS_VENV)/.requirements: requirements-backends.txt
	$(PYTHON) -m venv $(BACKENDS_VENV)
	$(BACKENDS_VENV)/bin/python -m pip install --quiet --no-compile -r requirements-backends.txt
	touch $@

sdk-packages:
	$(PYTHON) -m pip install --quiet -r requirements-poplar.txt
