PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/core
	PATH="$(CURDIR)/$(BIN):$$PATH" redan demo

test: .venv/test
	$(BIN)/pytest -n auto --dist loadfile

lint: .venv/test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

# PyTorch goes first, so that no other package picks its version.
.venv/test: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@ .venv/core
