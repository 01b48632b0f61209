PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-1.7B-Instruct
BIN := .venv/bin
INSTALL := $(BIN)/python -P -m pip install --disable-pip-version-check -c constraints.txt
SOURCES := pyproject.toml constraints.txt CMakeLists.txt $(wildcard kernels/cpu/*.* kernels/cpu/isa/*)

.PHONY: check-gpu test-gpu bench-gpu test-compose test-floors wheels
.PHONY: serve demo test test-sanitized simulate soak bench-elastic bench-attention bench-planning bench-ranks
.PHONY: bench-steps bench-ratios bench-fidelity bench-router bench-isolation bench-overload
.PHONY: bench-peers bench-pipelines bench-roles bench-migration bench-caches bench-learning
.PHONY: bench-application fuzz-schemas prerequisites

serve: .venv/installed
	$(BIN)/twinpool serve $(ARGS)

demo: .venv/installed
	@$(BIN)/python -P -m twinpool.bench.demo

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

test-compose: .venv/installed-dev wheels
	sh tests/compose/stand-ins.sh
	$(BIN)/pytest tests/compose --timeout 2400 $(ARGS)

# The tests that lean most on libraries, with the lowest versions that pyproject.toml allows.
FLOOR_TESTS := tests/bench tests/bridge tests/checkpoint tests/cli tests/server tests/engine/test_families.py \
	tests/planner/test_command.py $(addprefix tests/system/test_,api.py groups.py openai.py)
test-floors: | $(BIN)/pip
	$(PYTHON) -m venv build/floors
	$(BIN)/python scripts/requirements.py floors >build/floors/requirements.txt
	build/floors/bin/pip install -r build/floors/requirements.txt -C build-dir=build/floors/kernels . \
		anthropic hypothesis jsonschema openai pytest pytest-timeout scipy sentencepiece
	build/floors/bin/pytest $(or $(ARGS),$(FLOOR_TESTS))

# All that the Dockerfile installs, for its Python and this machine's architecture.
wheels: | $(BIN)/pip
	@rm -f wheels/torch-*  # pip would prefer a CPU build that an earlier run left.
	$(BIN)/python scripts/requirements.py run build | $(BIN)/pip download --quiet -c constraints.txt \
		--python-version 3.11 --only-binary :all: --dest wheels -r /dev/stdin

test-sanitized: .venv/installed-dev
	cmake -S . -B build/sanitized -DCMAKE_BUILD_TYPE=RelWithDebInfo -DPython_EXECUTABLE=$(abspath $(BIN))/python \
		-Dnanobind_DIR=$$($(BIN)/python -P -m nanobind --cmake_dir) \
		-DCMAKE_CXX_FLAGS='-fsanitize=address,undefined -fno-sanitize-recover=all'
	cmake --build build/sanitized -j 2
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 $(BIN)/pytest -p sanitized --capture=sys \
		tests/engine --ignore tests/engine/test_cuda.py -k "not gemma and not phi and not neox" \
		tests/kernels/test_multiply.py tests/kernels/test_team.py tests/bridge/test_fuzz.py

check-gpu: .venv/installed
	$(BIN)/python scripts/gpu/check.py $(ARGS)

# These two need only torch and Triton, so they use $(PYTHON) as it is.
test-gpu:
	$(PYTHON) scripts/gpu/agreement.py

bench-gpu:
	$(PYTHON) scripts/gpu/steps.py $(ARGS)

simulate: .venv/installed-dev
	$(BIN)/python -P tests/support/simulation.py $(or $(ARGS),0 5000)

soak: .venv/installed-dev
	$(BIN)/python scripts/stress/soak.py $(ARGS)

fuzz-schemas: .venv/installed
	$(BIN)/python scripts/stress/fuzz.py $(ARGS)

bench-isolation: .venv/installed
	PYTHONPATH=scripts/benchmarks $(BIN)/python scripts/stress/isolation.py $(ARGS)

bench-overload: .venv/installed
	$(BIN)/python scripts/stress/overload.py $(ARGS)

bench-elastic: .venv/installed
	$(BIN)/python scripts/benchmarks/elastic.py $(ARGS)

bench-attention: .venv/installed
	$(BIN)/python scripts/benchmarks/attention.py $(ARGS)

bench-planning: .venv/installed
	$(BIN)/python scripts/benchmarks/planning.py $(ARGS)

bench-ranks: .venv/installed
	$(BIN)/python scripts/benchmarks/ranks.py $(ARGS)

bench-migration: .venv/installed
	$(BIN)/python scripts/benchmarks/migration.py $(ARGS)

bench-learning: .venv/installed
	$(BIN)/python scripts/benchmarks/learning.py $(ARGS)

bench-application: .venv/installed-dev
	$(BIN)/python scripts/benchmarks/application.py $(ARGS)

bench-roles: .venv/installed
	$(BIN)/python scripts/benchmarks/roles.py $(ARGS)

bench-pipelines: .venv/installed
	$(BIN)/python scripts/benchmarks/pipelines.py $(ARGS)

bench-steps: .venv/installed
	$(BIN)/python scripts/benchmarks/steps.py $(MODEL) $(ARGS)

bench-caches: .venv/installed
	$(BIN)/python scripts/benchmarks/caches.py $(ARGS)

bench-ratios: .venv/installed
	$(BIN)/python scripts/benchmarks/ratios.py $(ARGS)

bench-peers: .venv/installed
	$(BIN)/python scripts/benchmarks/peers.py $(ARGS)

bench-router: .venv/installed
	$(BIN)/python scripts/benchmarks/streams.py $(ARGS)

bench-fidelity: .venv/installed-dev
	$(BIN)/python scripts/benchmarks/fidelity.py $(MODEL) $(ARGS)

.venv/installed: $(SOURCES) | $(BIN)/pip prerequisites
	$(INSTALL) -e .
	@touch $@

.venv/installed-dev: $(SOURCES) | $(BIN)/pip prerequisites
	$(INSTALL) -e '.[dev]'
	@touch $@ .venv/installed

$(BIN)/pip: | prerequisites
	$(PYTHON) -m venv .venv

prerequisites:
	@PYTHON='$(PYTHON)' CXX='$(CXX)' GOALS='$(MAKECMDGOALS)' sh scripts/prerequisites.sh
