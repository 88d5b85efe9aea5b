# The interpreter that .venv is made from: the one in .python-version if it is installed, else python3.
PINNED := python$(shell cat .python-version)
PYTHON ?= $(shell $(PINNED) -V >/dev/null 2>&1 && echo $(PINNED) || echo python3)
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: install demo test test-slow lint gpu-check

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/rgbtdet demo

test: $(INSTALLED)
	$(BIN)/pytest -n 2 -m 'not slow'

test-slow: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist worksteal -m slow --durations 10

# mypy sees the folders as they are installed: as subpackages of rgbtdet.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	tree=$$(mktemp -d) && trap 'rm -rf "$$tree"' EXIT && mkdir "$$tree/rgbtdet" && \
	ln -s "$(CURDIR)"/rgbtdet/*.py $(foreach part,bench data eval infer kernels model train,"$(CURDIR)/$(part)") "$$tree/rgbtdet" && \
	cd "$$tree" && "$(abspath $(BIN))/mypy" --config-file "$(CURDIR)/pyproject.toml" --cache-dir "$(CURDIR)/.mypy_cache" -p rgbtdet

# STEPS="doctor tests" picks steps, TOY=1 rehearses on the CPU, and ARGS passes other flags.
# HOST=python3 uses that interpreter's own PyTorch, with no network; COMMIT names a checkout that has no history.
GPU_CHECK = -P -m rgbtdet.bench.gpu_check $(STEPS) $(if $(TOY),--toy) $(ARGS)
export RGBTDET_COMMIT = $(or $(COMMIT),$(shell git describe --always --dirty --exclude='*' 2>/dev/null))
ifdef HOST
gpu-check:
	rm -rf build
	$(HOST) -m pip install --quiet --no-index --no-deps --no-build-isolation --ignore-requires-python --target build/host .
	PYTHONPATH="$(CURDIR)/build/host$${PYTHONPATH:+:$$PYTHONPATH}" $(HOST) $(GPU_CHECK)
else
gpu-check: $(INSTALLED)
	$(BIN)/python $(GPU_CHECK)
endif
