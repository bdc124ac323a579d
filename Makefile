PYTHON ?= python3
BIN := .venv/bin
# With a driver the demo runs on the GPU, which takes torch. Its CUDA build brings an NVRTC along.
DEMO_NEEDS := $(if $(shell command -v nvidia-smi),. torch,.)

.PHONY: demo test test-all test-gpu lint

demo: .venv/demo-ready
	$(BIN)/tilewright demo

test: lint .venv-cu12/ready
	$(BIN)/pytest -q -n auto $(PYTEST_FLAGS)
	.venv-cu12/bin/pytest -q -n auto tests/test_builds.py $(PYTEST_FLAGS)

test-all:
	$(MAKE) test PYTEST_FLAGS=--everything

test-gpu: .venv/dev-ready
	$(BIN)/pytest -q -n 8 -m gpu --everything

lint: .venv/dev-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/demo-ready: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e $(DEMO_NEEDS)
	touch $@

.venv/dev-ready: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.[cu13,dev]'
	touch $@

# NVRTC 13 cannot build for Pascal or Volta, and one environment holds one NVRTC.
.venv-cu12/ready: pyproject.toml
	$(PYTHON) -m venv .venv-cu12
	.venv-cu12/bin/pip install -q -e '.[cu12]' pytest pytest-xdist hypothesis
	touch $@
