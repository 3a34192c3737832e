PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench lowest

demo: .venv/core
	$(BIN)/redan demo --out demo
	@echo "To run these, first: . $(BIN)/activate"

test: .venv/test
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n auto --dist loadfile

lint: .venv/test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

# The tests, with each library at its lower bound in pyproject.toml. XGBoost's bound is tested on
# its CPU build, and PyTorch stays at the tests' version.
lowest:
	rm -rf .venv-lowest && $(PYTHON) -m venv .venv-lowest
	sed -n '/^dependencies/,/^all =/p' pyproject.toml | grep -oE '"[^"]+>=[0-9.]+' \
	  | sed -E '/"torch/d; s/"|\[.*\]//g; s/>=/==/' > .venv-lowest/pins
	.venv-lowest/bin/pip install --quiet torch==2.13.0
	.venv-lowest/bin/pip install --quiet --constraint .venv-lowest/pins --editable '.[test]'
	.venv-lowest/bin/pip install --quiet --no-deps $$(sed -n 's/^xgboost/&-cpu/p' .venv-lowest/pins)
	.venv-lowest/bin/pytest -n auto --dist loadfile $(TESTS)

# ONLY="audit watch" picks jobs. REDAN_DATA names the folder of public data.
bench: .venv/test
	$(BIN)/python -m benchmarks all-commands $(ONLY)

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
