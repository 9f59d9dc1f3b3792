# Every target does its own set-up. All that you need is Python 3.11 or later, and make.

PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
VLLM_VERSION := 0.32.0
VLLM ?= .venv-vllm/$(VLLM_VERSION)
BASELINE ?= baselines/canary
OUT ?= runs/nightly-$(shell date +%Y%m%d-%H%M%S)
NIGHTLY_DURATION ?= 30m
SEEDS ?= 0 1 2
JOBS ?= 2

# Make itself says nothing about a setting that is misspelt, or left empty by an unset shell variable.
SETTINGS := PYTHON VLLM_VERSION VLLM BASELINE OUT NIGHTLY_DURATION SEEDS JOBS
GIVEN := $(foreach name,$(.VARIABLES),$(if $(findstring command line,$(origin $(name))),$(name)))
$(foreach name,$(filter-out $(SETTINGS),$(GIVEN)),$(warning $(name) is none of the settings: $(SETTINGS)))
$(foreach name,$(SETTINGS),$(if $($(name)),,$(error $(name) is empty; give it a value, or leave it out)))

# A build under .venv-vllm is ours to install. Any other is the user's own.
INSTALLABLE := $(patsubst .venv-vllm/%,%,$(filter .venv-vllm/%,$(VLLM:/=)))
INSTALL_BUILD := $(if $(INSTALLABLE),$(BIN)/python scripts/install_vllm.py $(INSTALLABLE))

.PHONY: soak test lint test-slow test-vllm test-patches nightly baseline reproduce score-detector vllm vllm-sources

soak: $(READY)
	$(BIN)/alh soak --duration 1m

test: $(READY)
	$(BIN)/pytest -n $(JOBS) --dist loadfile

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Whole soaks of the embedded engine, and installs from a wheel and from git.
test-slow: $(READY)
	$(BIN)/pytest -n $(JOBS) --maxschedchunk 1 -m slow

test-vllm: vllm
	$(BIN)/pytest -m vllm

test-patches: vllm vllm-sources
	$(BIN)/pytest -n $(JOBS) --dist loadgroup -m releases tests/plugin

# The gate: fails on `regression` and on `inconclusive`.
nightly: $(READY)
	$(INSTALL_BUILD)
	$(BIN)/alh soak --engine vllm --vllm "$(VLLM)" --duration "$(NIGHTLY_DURATION)" --baseline "$(BASELINE)" --out "$(OUT)"

# Moves the pin. Do it on purpose and commit the result: following the last green run would ratchet downward.
baseline: $(READY)
	$(INSTALL_BUILD)
	rm -rf runs/baseline
	$(BIN)/alh soak --engine vllm --vllm "$(VLLM)" --duration 2m --out runs/baseline
	mkdir -p "$(BASELINE)"
	cp runs/baseline/run.sqlite "$(BASELINE)"

# The drift on unmodified vLLM 0.22.1, then patched, then on a fixed release: three soaks for each seed.
reproduce: vllm
	$(BIN)/python scripts/install_vllm.py 0.22.1
	$(BIN)/python -m benchmarks.reproduce vllm --seeds $(SEEDS)
	$(BIN)/pytest -m reproduction

# False alarms and delay on simulated twelve-hour runs.
score-detector: $(READY)
	$(BIN)/python -m benchmarks.detector

vllm: $(READY)
	$(BIN)/python scripts/install_vllm.py $(VLLM_VERSION)

vllm-sources: $(READY)
	$(BIN)/python scripts/fetch_vllm_sources.py

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("alh needs Python 3.11 or later; name one with PYTHON=PATH")'
	@echo "Setting up .venv. The first time, torch takes some minutes to download."
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
