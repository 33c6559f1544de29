# Every target sets up .venv first, with the CuPy that suits the NVIDIA driver if there is one.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9]*\).*/\1/p' | head -n 1)
GPU_EXTRA := $(if $(filter 12,$(CUDA)),cuda12,$(if $(filter-out 9 10 11,$(CUDA)),cuda13))
RUN_READY := $(VENV)/.run$(GPU_EXTRA)
DEV_READY := $(VENV)/.dev$(GPU_EXTRA)

.PHONY: demo test lint bench check-install clean

demo: $(RUN_READY)
	$(BIN)/residency demo

test: $(DEV_READY)
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal

lint: $(DEV_READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy --strict

bench: $(DEV_READY)
	$(BIN)/python -m bench

check-install:
	PYTHON=$(PYTHON) bash .ci/check-install

clean:
	rm -rf $(VENV) build dist *.egg-info residency/devices/*.so

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Residency needs Python 3.11 or later. Name one with: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(RUN_READY): pyproject.toml setup.py residency/devices/relay.c | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --editable '.$(if $(GPU_EXTRA),[$(GPU_EXTRA)])'
	@touch $@

$(DEV_READY): pyproject.toml $(RUN_READY)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --editable '.[dev]'
	@touch $@
