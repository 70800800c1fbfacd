PYTHON ?= python3
# cpu, or a CUDA build such as cu130. Left empty, pip picks its default, which on most machines brings CUDA.
TORCH ?=
BIN := .venv/bin
CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda || true)
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
STAGE := $(BIN)/pip download --quiet --disable-pip-version-check
# torch is pinned and large, so the install tests reuse the copy in .venv.
ALL_BUT_TORCH := $(BIN)/python -c 'import tomllib; file = tomllib.load(open("pyproject.toml", "rb")); \
	print(*(each for each in file["build-system"]["requires"] + file["project"]["dependencies"] \
	if not each.startswith("torch=")), sep="\n")'
FETCH := $(BIN)/python -c 'import sys; from model.checkpoint import Checkpoint; Checkpoint(sys.argv[1]).weight_files()'

# Playwright keeps a browser that it fetches in .venv.
export PLAYWRIGHT_BROWSERS_PATH := 0

.PHONY: serve setup test pytest coverage lint

serve: .venv/.serves
	$(BIN)/bridle serve $(ARGS)

setup: .venv/.tests .venv/.staged .venv/.browser .venv/.llama

test: lint pytest

# The tests of servers often wait, so they run first, and it takes three processes to keep two cores busy. An idle
# OpenMP thread spins by default, which takes a core from the other test processes.
pytest: setup
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 3 --dist loadgroup --no-loadscope-reorder $(ARGS)

coverage: setup
	$(BIN)/pytest --cov=decoding tests/decoding tests/deployments $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

.venv/.made:
	$(PYTHON) -m venv .venv
	touch $@

.venv/.serves: .venv/.made pyproject.toml constraints.txt
	@echo "Installing torch and Ray, which takes a few minutes."
ifeq ($(TORCH),)
	$(INSTALL) torch==2.13.0
else
	$(INSTALL) uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --torch-backend $(TORCH) --constraint constraints.txt torch==2.13.0
endif
	$(INSTALL) --editable .
	$(FETCH) HuggingFaceTB/SmolLM2-135M-Instruct
	-$(BIN)/python -m model.kernels
	touch $@

.venv/.tests: .venv/.serves
	$(INSTALL) --editable '.[dev]'
	$(FETCH) distilbert/distilgpt2
	touch $@

# The tests run offline, so what the install tests need is staged here: the pinned build tools in wheels/, and in
# newest/ what pip picks with no constraints file.
.venv/.staged: .venv/.made pyproject.toml constraints.txt
	$(STAGE) --constraint constraints.txt --dest .venv/wheels hatchling uv
	rm -rf .venv/newest
	$(ALL_BUT_TORCH) > .venv/newest.txt
	$(STAGE) --dest .venv/newest --requirement .venv/newest.txt
	touch $@

# The playground's tests need Chromium. Root gets Debian's, and anyone else gets Playwright's.
.venv/.browser: .venv/.tests
	command -v chromium || command -v chromium-browser || command -v google-chrome || \
	if [ "$$(id -u)" = 0 ] && command -v apt-get; then \
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends chromium; \
	else $(BIN)/playwright install --only-shell chromium; fi
	touch $@

# The tests of --upstream run a real llama-server, and are skipped without one.
.venv/.llama: .venv/.made
ifeq ($(CONDA),)
	@echo "There is no micromamba, mamba or conda to fetch llama-server with, so the tests use one on the path, if any."
else
	$(CONDA) create --quiet --yes --prefix "$(CURDIR)/.venv/llama" --override-channels --channel conda-forge 'llama.cpp=9222=cpu*'
	touch $@
endif

# The manifest ends with a copy of the Serve config that listens on every address.
deploy/rayservice.yaml: serve_config.yaml
	sed '/^  serveConfigV2:/q' $@ > $@.new
	sed -e 's/^./    &/' -e 's/host: 127.0.0.1.*/host: 0.0.0.0/' $< >> $@.new
	mv $@.new $@
