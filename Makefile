PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test check-docs lint bench gpu-check

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt \
		--editable '.[dev,pretrained,ray,tensorboard]'
	touch $@

demo: install
	$(BIN)/python cli.py search --dataset digits
	$(BIN)/python cli.py retrain --arch MORNet-digits-1

test: install
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4

check-docs: install
	$(BIN)/python docs/check.py

bench: install
	$(BIN)/python benchmarks/bench.py

gpu-check: install
	$(BIN)/python benchmarks/gpu_check.py $(if $(DATA),--data '$(DATA)') \
		$(if $(PARTS),--parts $(PARTS))

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
