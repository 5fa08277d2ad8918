PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

export NO_ALBUMENTATIONS_UPDATE := 1
export ALBUMENTATIONS_NO_TELEMETRY := 1

.PHONY: demo test lint docs speed speed-avx2 gpu

demo: $(VENV)/has-benchmarks
	$(BIN)/python benchmarks/denoise.py

test: $(VENV)/has-dev
	$(BIN)/python -m pytest

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/has-docs
	$(BIN)/python -m mkdocs build --strict

# With these, glibc keeps freed memory, so that no library is timed waiting for fresh pages.
KEEP_MEMORY := MALLOC_MMAP_THRESHOLD_=1000000000 MALLOC_TRIM_THRESHOLD_=4000000000
SPEED := $(BIN)/python benchmarks/speed.py --out benchmarks/results/speed

speed: $(VENV)/has-dev
	$(KEEP_MEMORY) $(SPEED)-cpu.json --parts calls
	$(SPEED)-cpu-costs.json --parts scaling memory start loader

speed-avx2: $(VENV)/has-dev
	$(KEEP_MEMORY) $(SPEED)-cpu-avx2.json --parts calls --groups torchvision albumentations types interfaces matrix tools

# Uses the interpreter that you name, as GPU machines come with a torch of their own.
gpu:
	$(PYTHON) -c "import torch; torch.zeros(1, device='cuda')"
	$(PYTHON) -m pytest -m cuda --numprocesses auto --maxprocesses 8 tests/core tests/kernels
	PYTHONPATH=.:$$PYTHONPATH $(PYTHON) benchmarks/speed.py --device cuda --out benchmarks/results/speed-cuda.json

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

.PRECIOUS: $(VENV)/has-%
$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[$*]"
	touch $@
