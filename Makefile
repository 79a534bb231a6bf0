# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --constraint constraints.txt --editable
# pip does this for any install but an editable one.
COMPILE := $(BIN)/python -m compileall -q src

.PHONY: demo test setup lint

demo: .venv/core-installed
	$(BIN)/runcast predict llama-3.1-8b --mode train --lora-rank 16 --checkpointing --batch 4 --seq 2048 \
	    --tokens 100M --on rtx-4090,a100-sxm-80gb,h100-sxm
	$(BIN)/runcast run --allow-weak-isolation --on a100-sxm-40gb,h100-sxm --gpus 8 examples/train_gpt.py --batch 8

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile

setup: .venv/all-installed

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "runcast needs Python 3.11 or newer. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/core-installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	$(COMPILE)
	touch $@

.venv/all-installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[all,dev]"
	$(COMPILE)
	touch $@ .venv/core-installed
