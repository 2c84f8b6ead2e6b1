# Every target sets up what it needs. ENVS is where the environments go.
# This file keeps to what GNU Make 3.81, the one in macOS, understands.

ENVS ?= .venvs
# The python3 of macOS is 3.9, which is too old.
PYTHON ?= $(shell for p in python3 python3.13 python3.12 python3.11 python3.10; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null && echo $$p && break; done)

# Paths stay relative, because Make would split the checkout's own path at a space.
ifneq ($(words $(ENVS)),1)
$(error ENVS must name one folder, with no space in its path)
endif
DEV := $(ENVS)/dev
NEWEST := $(ENVS)/newest
INTEROP := $(ENVS)/interop
# An environment may serve several checkouts in turn. Its stamp names the one installed in it.
STAMP := .installed-$(firstword $(shell (pwd; cat pyproject.toml constraints.txt tests/interop/requirements.txt) | cksum))

define install
	@test -n '$(PYTHON)' || { echo 'Python 3.10 or later is needed. Set PYTHON to one.' >&2; exit 2; }
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	rm -f $(@D)/.installed-*
	$(@D)/bin/python -m pip install --quiet $(1)
	touch $@
endef

.PHONY: help demo test test-scale test-newest test-interop lint bench bench-programs kernels fuzz samples pins clean

help:
	@echo 'make demo           convert the sample checkpoints'
	@echo 'make test           run the tests'
	@echo 'make test-scale     test the limits, and very large models'
	@echo 'make test-newest    run the tests on the newest torch'
	@echo 'make test-interop   test with Ultralytics, Lightning, Transformers, LibTorch and Dask'
	@echo 'make lint           run ruff, mypy and import-linter'
	@echo 'make bench          measure speed and memory'
	@echo 'make bench-programs measure what rehearse and run cost'
	@echo 'make kernels        compare rehearse with the MPS failures that torch expects'
	@echo 'make fuzz           fuzz the parsers'
	@echo 'make convert SRC=folder OUT=folder [FORMAT=safetensors]'

$(DEV)/$(STAMP):
	$(call install,-c constraints.txt -e '.[dev]')

$(NEWEST)/$(STAMP):
	$(call install,-r requirements-newest.txt -e '.[dev]')

$(INTEROP)/$(STAMP):
	$(call install,-r tests/interop/requirements.txt -e .)

demo: $(DEV)/$(STAMP)
	$(DEV)/bin/ckptconv convert sample_checkpoints/yolo_style.pt --out-dir build/demo
	@echo
	$(DEV)/bin/ckptconv convert sample_checkpoints --out-dir build/demo --verify

# Many tests start the command, which would compile itself each time where bytecode is not kept.
test: $(DEV)/$(STAMP)
	$(DEV)/bin/python -m compileall -q src
	$(DEV)/bin/python -m pytest -n auto -m 'not scale' $(PYTEST_FLAGS)

test-scale: $(DEV)/$(STAMP)
	$(DEV)/bin/python -m pytest -n auto -m scale $(PYTEST_FLAGS)

# These folders test our own dealings with the disk, the network and the terminal, and not torch's.
WITHOUT_TORCH := tests/trees tests/tables tests/test_packaging.py

test-newest: $(NEWEST)/$(STAMP)
	$(NEWEST)/bin/python -m pip install --quiet --upgrade -r requirements-newest.txt
	$(NEWEST)/bin/python -m pytest -n auto -m 'not scale' $(addprefix --ignore=,$(WITHOUT_TORCH)) $(PYTEST_FLAGS)

test-interop: $(INTEROP)/$(STAMP)
	$(INTEROP)/bin/python -m pytest -n auto --dist loadfile -o addopts=--strict-markers tests/interop $(PYTEST_FLAGS)

lint: $(DEV)/$(STAMP)
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports --no-cache

bench: $(DEV)/$(STAMP)
	$(DEV)/bin/python benchmarks/run.py $(BENCH_FLAGS)

bench-programs: $(INTEROP)/$(STAMP)
	$(INTEROP)/bin/python benchmarks/programs.py $(BENCH_FLAGS)

kernels: $(DEV)/$(STAMP) $(NEWEST)/$(STAMP)
	$(DEV)/bin/python benchmarks/kernel_coverage.py
	$(NEWEST)/bin/python benchmarks/kernel_coverage.py

fuzz: $(DEV)/$(STAMP)
	$(DEV)/bin/python -m pip install --quiet atheris
	$(DEV)/bin/python fuzz/run.py $(FUZZ_FLAGS)

samples: $(DEV)/$(STAMP)
	$(DEV)/bin/python sample_checkpoints/make_samples.py

pins: $(DEV)/$(STAMP)
	$(DEV)/bin/python tests/pinned/pins.py

clean:
	rm -rf build dist

CKPTCONV ?= $(DEV)/bin/ckptconv
CKPTCONV_SETUP := $(if $(filter $(DEV)/%,$(CKPTCONV)),$(DEV)/$(STAMP))
include convert.mk
