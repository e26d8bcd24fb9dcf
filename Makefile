# Each target sets up .venv by itself. It needs only Python 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint gpu

demo: .venv/has-package
	$(BIN)/caffelite demo

test: .venv/has-test
	$(BIN)/pytest -n auto

# NETS are deploy prototxts to time besides LeNet.
gpu: .venv/has-test .venv/has-gpu
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('PyTorch finds no GPU')"
	$(BIN)/pytest -k "torch-cuda or test_gpu"
	$(BIN)/python scripts/benchmark_gpu.py data/lenet_deploy.prototxt $(NETS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-package: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/has-test .venv/has-dev .venv/has-gpu: .venv/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
