PYTHON ?= python3
BIN := .venv/bin
# With a driver the demo runs on the GPU, which takes torch. Its CUDA build brings an NVRTC along.
DEMO_NEEDS := $(if $(shell command -v nvidia-smi),. torch,.)

# Compiling all of torch and transformers ahead takes minutes, so only what is imported is compiled, and then kept.
INSTALL := install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE
# The tests run side by side, so threads inside each would only fight over the cores.
ONE_THREAD := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
# Only exhaustive tests take minutes.
PYTEST_FLAGS ?= -o faulthandler_timeout=240

.PHONY: demo test test-all test-gpu test-cu12 test-cu13 lint docs

demo: .venv/demo-ready
	$(BIN)/tilewright demo

# No step waits for another but for its environment, so that no core is idle.
test:
	$(MAKE) -j2 test-cu13 test-cu12 lint docs

test-cu13: .venv/dev-ready
	$(ONE_THREAD) $(BIN)/pytest -q -p no:logging -n auto --dist worksteal $(PYTEST_FLAGS)

test-cu12: .venv-cu12/ready
	$(ONE_THREAD) .venv-cu12/bin/pytest -q $(shell find tests -name 'test_*builds.py') $(PYTEST_FLAGS)

test-all:
	$(MAKE) test PYTEST_FLAGS=--everything

test-gpu: .venv/dev-ready
	$(BIN)/pytest -q -n 8 -m gpu --everything

lint: .venv/dev-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/dev-ready
	$(BIN)/mkdocs build

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/demo-ready: pyproject.toml | $(BIN)/pip
	$(BIN)/pip $(INSTALL) -e $(DEMO_NEEDS)
	touch $@

.venv/dev-ready: pyproject.toml | $(BIN)/pip
	$(BIN)/pip $(INSTALL) -e '.[cu13,dev]'
	touch $@

# NVRTC 13 cannot build for Pascal or Volta, and one environment holds one NVRTC.
# The other install writes the package's metadata in src at the same time, so this one writes it elsewhere.
.venv-cu12/ready: pyproject.toml | $(BIN)/pip
	$(PYTHON) -m venv --without-pip .venv-cu12
	printf '[egg_info]\negg_base = .venv-cu12\n' > .venv-cu12/setup.cfg
	DIST_EXTRA_CONFIG=.venv-cu12/setup.cfg $(BIN)/pip --python .venv-cu12/bin/python $(INSTALL) -e '.[cu12]' 'pytest>=9' pytest-xdist hypothesis
	touch $@
