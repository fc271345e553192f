PYTHON ?= python3
VENV := .venv
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
# Beside a GPU, torch must be one whose NCCL is SGLang's.
PACKAGE := $(if $(shell command -v nvidia-smi),-e '.[cuda]',-e . torch==2.13.0)
# One test process per core, each with one thread.
PYTEST := OMP_NUM_THREADS=1 $(VENV)/bin/pytest -n 2 --dist loadgroup --no-loadscope-reorder

.PHONY: train test quick test-long e2e-gpu lint docs programs

train: $(VENV)/.base
	$(VENV)/bin/harness train key-lookup $(ARGS)
	@echo "For those commands, first: source $(VENV)/bin/activate"

test: $(VENV)/.dev programs
	$(VENV)/bin/harness sglang install --device cpu
	$(PYTEST) -m 'not long' --durations 10

quick: $(VENV)/.dev
	$(PYTEST) tests -m 'not slow and not long'

# One at a time: each uses every core, and one goes by the machine's free memory.
test-long: $(VENV)/.dev programs
	$(VENV)/bin/harness sglang install --device cpu
	$(VENV)/bin/pytest -m long --durations 0

e2e-gpu: $(VENV)/.dev
	$(VENV)/bin/pytest e2e/gpu

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

docs: $(VENV)/.base
	$(VENV)/bin/python -m harness.config.reference > docs/config.md

# Tests that need a program which is still missing are skipped by name.
programs: $(VENV)/.base
	@tests/programs.sh $(VENV)

$(VENV)/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q -c constraints.txt $(PACKAGE)
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(VENV)/bin/pip install -q -c constraints.txt -e '.[dev]'
	touch $@
