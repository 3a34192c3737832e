PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/core .venv/kernels
	$(BIN)/redan demo
	@echo "To run these, first: . $(BIN)/activate"

test: .venv/test .venv/kernels
	$(BIN)/pytest -n auto --dist loadfile

lint: .venv/test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

# Numba does not notice a change to a kernel that a kernel in another file calls.
LINKED := $(addprefix src/redan/,search/boxes/*.py defenses/guard/*.py faults/engines/*.py scan/features.py scan/records.py)
.venv/kernels: $(wildcard $(LINKED)) | $(BIN)/python
	find $(sort $(dir $(subst /engines/,/,$?))) -name '*.nb[ic]' -delete
	touch $@

# PyTorch goes first, so that no other package picks its version.
.venv/test: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@ .venv/core
