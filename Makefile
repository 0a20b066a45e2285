PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
IMAGE ?= examples/coffee.jpg
# The name goes to the shell as data, whatever characters it holds.
override IMAGE := $(value IMAGE)
export IMAGE

.PHONY: caption demo test lint

caption: $(VENV)/.base
	@$(VENV)/bin/nbt caption -- "$$IMAGE"

demo: $(VENV)/.demo
	@$(VENV)/bin/nbt demo

test: $(VENV)/.dev
	$(VENV)/bin/pytest

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/lint-imports --no-cache
	$(VENV)/bin/mypy

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --editable . >&2
	@touch $@

$(VENV)/.demo: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --editable ".[demo]" >&2
	@touch $@ $(VENV)/.base

$(VENV)/.dev: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --editable ".[dev]" >&2
	@touch $@ $(VENV)/.base $(VENV)/.demo
