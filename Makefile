PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bundle studies

# Install, and write reports/induction_heads/report.html.
demo: .venv/.installed
	$(BIN)/python -m analyses.induction_heads

test: .venv/.installed-dev
	$(BIN)/python -m pytest $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Rebuild a bundled run: make bundle NAME=regression
bundle: .venv/.installed
	$(BIN)/python scripts/bundle.py $(NAME)

# Recompute the stored tables of the ablation studies.
studies: .venv/.installed
	for name in ablations depth_vs_heads architectures data_diversity function_classes; do \
		$(BIN)/python -m analyses.$$name --scale quick && \
		$(BIN)/python scripts/store.py $$name || exit 1; \
	done

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@ .venv/.installed
