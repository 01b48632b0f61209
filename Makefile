PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-1.7B-Instruct
BIN := .venv/bin
INSTALL := $(BIN)/python -P -m pip install --disable-pip-version-check -c constraints.txt
SOURCES := pyproject.toml constraints.txt CMakeLists.txt $(wildcard kernels/cpu/*)

.PHONY: serve demo test bench-steps bench-ratios bench-fidelity bench-router prerequisites

serve: .venv/installed
	$(BIN)/twinpool serve $(ARGS)

demo: .venv/installed
	@$(BIN)/python -P -m twinpool.bench.demo

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright
	$(BIN)/pytest $(ARGS)

bench-steps: .venv/installed
	$(BIN)/python benchmarks/steps.py $(MODEL) $(ARGS)

bench-ratios: .venv/installed
	$(BIN)/python benchmarks/ratios.py $(ARGS)

bench-router: .venv/installed
	$(BIN)/python benchmarks/streams.py $(ARGS)

bench-fidelity: .venv/installed-dev
	$(BIN)/python benchmarks/fidelity.py $(MODEL) $(ARGS)

.venv/installed: $(SOURCES) | $(BIN)/pip prerequisites
	$(INSTALL) -e .
	@touch $@

.venv/installed-dev: $(SOURCES) | $(BIN)/pip prerequisites
	$(INSTALL) -e '.[dev]'
	@touch $@ .venv/installed

$(BIN)/pip: | prerequisites
	$(PYTHON) -m venv .venv

prerequisites:
	@PYTHON='$(PYTHON)' CXX='$(CXX)' sh scripts/prerequisites.sh
