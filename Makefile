# Every target does its own set-up. All that you need is Python 3.11 or later, and make.

PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
VLLM_VERSION := 0.32.0
VLLM ?= .venv-vllm/$(VLLM_VERSION)
BASELINE ?= baselines/canary
OUT ?= runs/nightly-$(shell date +%Y%m%d-%H%M%S)
NIGHTLY_DURATION ?= 30m
JOBS ?= 2

.PHONY: soak test lint test-slow test-vllm test-patches nightly baseline reproduce score-detector vllm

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
	$(BIN)/pytest -n $(JOBS) -m slow

test-vllm: vllm
	$(BIN)/pytest -m vllm

test-patches: vllm
	$(BIN)/python scripts/fetch_vllm_sources.py
	$(BIN)/pytest -m releases

# The gate: fails on `regression` and on `inconclusive`.
nightly: $(READY) $(if $(filter .venv-vllm/%,$(VLLM)),vllm)
	$(BIN)/alh soak --engine vllm --vllm "$(VLLM)" --duration $(NIGHTLY_DURATION) --baseline "$(BASELINE)" --out "$(OUT)"

# Moves the pin. Do it on purpose and commit the result: following the last green run would ratchet downward.
baseline: vllm
	rm -rf runs/baseline
	$(BIN)/alh soak --engine vllm --vllm "$(VLLM)" --duration 2m --out runs/baseline
	mkdir -p "$(BASELINE)"
	cp runs/baseline/run.sqlite "$(BASELINE)"

# The drift on unmodified vLLM 0.22.1, then patched, then on a fixed release: nine soaks of five minutes.
reproduce: vllm
	$(BIN)/python scripts/install_vllm.py 0.22.1
	$(BIN)/python -m benchmarks.reproduce vllm
	$(BIN)/pytest -m reproduction

# False alarms and delay on simulated twelve-hour runs.
score-detector: $(READY)
	$(BIN)/python -m benchmarks.detector

vllm: $(READY)
	$(BIN)/python scripts/install_vllm.py $(VLLM_VERSION)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
