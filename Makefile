PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
FETCH := $(BIN)/python -c 'import sys; from model.checkpoint import Checkpoint; Checkpoint(sys.argv[1]).weight_files()'

.PHONY: serve setup test lint

serve: .venv/.serves
	$(BIN)/bridle serve $(ARGS)

setup: .venv/.tests

test: lint
	$(BIN)/pytest $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

.venv/.serves: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	@echo "Installing torch and Ray, which takes a few minutes."
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable .
	$(FETCH) HuggingFaceTB/SmolLM2-135M-Instruct
	-$(BIN)/python -m model.kernels
	touch $@

# The tests run offline, so the tools that the install tests need are staged here.
.venv/.tests: .venv/.serves
	$(INSTALL) --editable '.[dev]'
	$(BIN)/pip download --quiet --disable-pip-version-check --constraint constraints.txt --dest .venv/wheels hatchling uv
	$(FETCH) distilbert/distilgpt2
	touch $@

# The manifest ends with a copy of the Serve config that listens on every address.
deploy/rayservice.yaml: serve_config.yaml
	sed '/^  serveConfigV2:/q' $@ > $@.new
	sed -e 's/^./    &/' -e 's/host: 127.0.0.1.*/host: 0.0.0.0/' $< >> $@.new
	mv $@.new $@
