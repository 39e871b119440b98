PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: demo setup test lint

demo: .venv/.base
	$(BIN)/outcrop run recipes/demo.yaml

setup: .venv/.dev build/typing/outcrop

test: lint
	$(BIN)/pytest -n 2

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p outcrop.pipeline -p outcrop.stages

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[dev]'
	touch $@ .venv/.base

# mypy and editors cannot follow setuptools' package-dir mapping, so they get the installed names as links.
build/typing/outcrop:
	mkdir -p $@
	ln -s ../../../pipeline ../../../stages $@
