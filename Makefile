PYTHON ?= python3
VENV := .venv
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
# Beside a GPU, torch must be one whose NCCL is SGLang's.
PACKAGE := $(if $(shell command -v nvidia-smi),-e '.[cuda]',-e . torch==2.13.0)
# Simulated cards need torch's build for CUDA, which only Linux has.
IS_LINUX := $(filter Linux,$(shell uname))
DEV_PACKAGE := -e '.[dev]' $(if $(IS_LINUX),-e '.[cuda]' torch==2.14.1)
# One test process per core, each with one thread. Without bytecode, each process that a test starts compiles the harness.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(VENV)/bin/pytest -n 2 --dist loadgroup --no-loadscope-reorder
# On the machine's GPUs, or else on simulated ones. Only those can be shared by two test processes.
ON_CARDS := $(VENV)/bin/python -m e2e.simulated
SIDE_BY_SIDE := $(if $(shell command -v nvidia-smi),,-n 2 --dist loadgroup)

.PHONY: train test quick test-long e2e-gpu lint docs programs

train: $(VENV)/.base
	$(VENV)/bin/harness train key-lookup $(ARGS)
	@echo "For those commands, first: source $(VENV)/bin/activate"

test: $(VENV)/.dev programs
	$(VENV)/bin/harness sglang install --device cpu
	$(PYTEST) -m 'not long' --ignore e2e/gpu --durations 10
	$(if $(IS_LINUX),$(ON_CARDS) $(VENV)/bin/pytest e2e/gpu -m quick $(SIDE_BY_SIDE))

quick: $(VENV)/.dev
	$(PYTEST) tests -m 'not slow and not long'

# One at a time: each uses every core, and one goes by the machine's free memory.
test-long: $(VENV)/.dev programs
	$(VENV)/bin/harness sglang install --device cpu
	$(VENV)/bin/pytest -m long --durations 0

e2e-gpu: $(VENV)/.dev programs
	$(ON_CARDS) $(VENV)/bin/pytest e2e/gpu $(SIDE_BY_SIDE) $(ARGS)

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

docs: $(VENV)/.base
	$(VENV)/bin/python -m harness.config.reference > docs/reference/config.md

# Tests that need a program which is still missing are skipped by name.
programs: $(VENV)/.dev
	@tests/programs.sh $(VENV)

$(VENV)/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q -c constraints.txt $(PACKAGE)
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q -c constraints.txt $(DEV_PACKAGE)
	touch $(VENV)/.base $@
