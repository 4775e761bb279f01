PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test lint docs bundle studies

# Install, and write reports/induction_heads/report.html. CPU=1 takes PyTorch's small CPU build.
demo: .venv/.installed
	@$(BIN)/python -m analyses.induction_heads

# The models are too small to gain from a second thread, so two processes take a file each.
test: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Build the manual and the API reference into site/.
docs: .venv/.installed-dev
	$(BIN)/python scripts/manual.py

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
	@$(PYTHON) -m venv .venv

define install
@echo "Installing into .venv. The first time, this takes a few minutes."
@if [ -n "$(CPU)" ]; then \
	$(PIP) torch --index-url https://download.pytorch.org/whl/cpu; \
elif [ "$$(uname)" = Linux ] && ! command -v nvidia-smi >/dev/null && [ ! -e $(BIN)/torchrun ]; then \
	echo "PyTorch's default build takes several GB for CUDA. With no GPU, press Ctrl-C and add CPU=1."; \
fi
@$(PIP) -e "$(1)"
@touch .venv/.installed $@
endef

.venv/.installed: pyproject.toml | $(BIN)/python
	$(call install,.)

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(call install,.[dev])
