PYTHON ?= python3
BIN := .venv/bin
# TORCH_BUILD=cpu spares Linux the CUDA libraries. It acts when .venv is first filled.
TORCH_BUILD ?=
LOWEST ?= .venv-lowest
UV ?= $(BIN)/uv

.PHONY: demo test test-lowest install-lowest lint install

demo: install
	$(BIN)/python train.py warp=anisotropic padding=16

test: .venv/.installed-dev
	$(BIN)/python -m pytest

# The oldest Python and the lowest versions that pyproject.toml allows. The test tools stay current.
test-lowest: install-lowest
	$(LOWEST)/bin/python -m pytest

install-lowest: | $(UV)
	$(UV) venv --clear --python 3.11 $(LOWEST)
	$(UV) pip compile --quiet --python $(LOWEST) --resolution lowest-direct pyproject.toml > $(LOWEST)/lowest.txt
	$(UV) pip install --python $(LOWEST) --constraints $(LOWEST)/lowest.txt -e ".[dev]"

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

install: .venv/.installed

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install uv

.venv/.torch: | $(BIN)/python
ifneq ($(TORCH_BUILD),)
	$(BIN)/python -m pip install torch torchvision --index-url https://download.pytorch.org/whl/$(TORCH_BUILD)
endif
	touch $@

.venv/.installed: pyproject.toml | .venv/.torch
	$(BIN)/python -m pip install -e .
	touch $@

.venv/.installed-dev: pyproject.toml | .venv/.torch
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@ .venv/.installed
