# `make demo` and `make test` set up everything that they need in .venv.

SHELL := bash -o pipefail
PYTHON ?= python3
BIN := .venv/bin

# The CUDA module takes minutes to compile, so it is built only where there is a GPU to run it.
GNNLAYERS_CUDA ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo AUTO || echo OFF)
GNNLAYERS_CUDA_ARCHS ?= AUTO
# Except in the demo, a change that breaks the build must not pass for a missing compiler.
GNNLAYERS_CPU ?= ON
export GNNLAYERS_CPU GNNLAYERS_CUDA GNNLAYERS_CUDA_ARCHS
export PATH := $(CURDIR)/$(BIN):$(PATH)

CORE := $(shell find csrc -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
SETTINGS := $(GNNLAYERS_CUDA)-$(GNNLAYERS_CUDA_ARCHS)
INSTALLED := .venv/installed-$(SETTINGS)
PROGRESS := grep --line-buffered -E '^ *(\[[0-9]+/[0-9]+\]|gnnlayers:|Successfully installed)'

.PHONY: demo test install lint format benchmark site

demo: GNNLAYERS_CPU = AUTO
demo: install
	$(BIN)/gnnlayers fit --config rgcn_umls

# Threads that spin while they wait would take the cores from the other worker.
test: install
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n 2 --dist worksteal

benchmark: install
	$(BIN)/python -m benchmarks

site: .venv/ready
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	@$(BIN)/clang-format --dry-run --Werror $(CORE)

format: .venv/ready
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(CORE)

install: $(INSTALLED)

.venv/ready: pyproject.toml
	@echo "Installing torch and the tools for development in .venv"
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "pip>=25.1"
	$(BIN)/pip install --quiet --group dev
	$(BIN)/pip install --quiet --no-deps nvidia-cutlass==4.2.0.0
	touch $@

# Without build isolation the build folder stays valid, so a change recompiles only what it touches.
$(INSTALLED): .venv/ready CMakeLists.txt $(wildcard csrc/*.cmake) $(CORE)
	@echo "Building gnnlayers. The whole log is .venv/build.log"
	$(BIN)/pip install --verbose --no-build-isolation -Cbuild-dir=build/$(SETTINGS) \
	  -e ".[train,molecules]" 2>&1 | tee .venv/build.log | $(PROGRESS) \
	  || { tail -n 60 .venv/build.log; false; }
	rm -f .venv/installed-*
	touch $@
