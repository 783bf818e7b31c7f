PYTHON ?= python3
OLDEST_PYTHON ?= python3.12
BIN := .venv/bin
OLDEST := .venv-oldest
SUITE := -m pytest -q -n auto --maxprocesses 8 --dist worksteal
REPORT ?= reports/gpu.json
CATALOGUE := $(BIN)/convgen build codegen/catalogue.toml -o generated --kernels-only

.PHONY: test oldest installs lint format demo generated sweep fuzz gauge traffic overhead sparse models gpu fit rehearsal clean

test: .venv/.dev ## the test suite: on the GPU if there is one, else in Triton's interpreter
	$(BIN)/python $(SUITE) $(ARGS)

oldest: $(OLDEST)/.dev ## the test suite on Python 3.12, torch 2.11 and Triton 3.6; OLDEST_PYTHON=path names the Python
	$(OLDEST)/bin/python $(SUITE) $(ARGS)

installs: .venv/.dev ## the last commit, installed from a wheel, from a git URL and without Triton, and used there
	$(BIN)/python -m pytest -q --long tests/install $(ARGS)

lint: .venv/.dev ## style, types, and whether generated/ is stale
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p convgen
	$(CATALOGUE) --check

format: .venv/.dev
	$(BIN)/ruff format --exclude generated .
	$(BIN)/ruff check --fix --exclude generated .

demo: .venv/.demo ## ResNet-18's layers ranked, and run on generated kernels; PICTURE=path classifies your own
	$(BIN)/python examples/demo.py $(if $(PICTURE),"$(PICTURE)") $(ARGS)

generated: .venv/.dev ## after a change to a template or a schedule
	$(CATALOGUE)

sweep: .venv/.dev ## the long checks: many more random specs, and every candidate of every workload compiled
	$(BIN)/python -m pytest -q -n auto --dist worksteal --long -m long --ignore tests/models --ignore tests/install $(ARGS)

fuzz: .venv/.dev ## the property tests on 10,000 new cases; CASES=n for another number
	$(BIN)/python -m pytest -q -n auto --dist worksteal tests/properties --cases $(or $(CASES),10000) $(ARGS)

gauge: .venv/.dev ## static figures from the machine code for an H100; needs no GPU
	$(BIN)/python -m benchmarks.gauge $(ARGS)

traffic: .venv/.dev .venv/.models ## whole models' bytes and launches: eager, under Inductor and fused; needs no GPU
	$(BIN)/python -m benchmarks.traffic $(ARGS)

overhead: .venv/.dev ## what convgen's own Python costs per call; needs no GPU
	$(BIN)/python -m benchmarks.overhead

sparse: .venv/.dev .venv/.rivals ## sparse networks' launches and waits, a layer's Python, and a CPU's time beside spconv
	$(BIN)/python -m benchmarks.sparse_counts
	$(BIN)/python -m benchmarks.sparse_overhead
	$(BIN)/python -m benchmarks.sparse

models: .venv/.dev .venv/.models ## published models, before and after `convert` and through the drop-ins
	$(BIN)/python -m pytest -q --long tests/models $(ARGS)

gpu: ## limits, values, workloads, whole steps and tests on this machine's GPU, with the Python that is here; installs nothing
	@for python in $(PYTHON) python $(BIN)/python; do \
		if $$python -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))' 2>/dev/null; then \
			exec $$python -m benchmarks.gpu --report "$(REPORT)" $(ARGS); \
		fi; \
	done; \
	echo "No Python with PyTorch was found. Name one: make gpu PYTHON=/path/to/python" >&2; exit 2

fit: .venv/.dev ## the model of time, fitted to the report of `make gpu`; needs no GPU
	$(BIN)/python -m benchmarks.fit "$(REPORT)"

rehearsal: .venv/.dev ## how long `make gpu` and a model's first steps will take, by stored compile times; needs no GPU
	$(BIN)/python -m benchmarks.gpu.rehearsal $(ARGS)
	$(BIN)/python -m benchmarks.first_step $(ARGS)

clean:
	rm -rf .venv $(OLDEST) build dist *.egg-info .mypy_cache .pytest_cache .ruff_cache

$(BIN)/python:
	$(PYTHON) -m venv .venv

# A stamp per extra, so that each is installed once, and again when the dependencies change.
.venv/.dev .venv/.demo .venv/.models .venv/.rivals: .venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

$(OLDEST)/bin/python:
	@"$(OLDEST_PYTHON)" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 12))' 2>/dev/null || { \
		echo "$(OLDEST_PYTHON) is not a working Python 3.12. Name one: make oldest OLDEST_PYTHON=/path/to/python3.12" >&2; \
		exit 2; }
	"$(OLDEST_PYTHON)" -m venv $(OLDEST)

$(OLDEST)/.dev: pyproject.toml | $(OLDEST)/bin/python
	$(OLDEST)/bin/python -m pip install --quiet --editable ".[dev]" "torch==2.11.*" "triton==3.6.*"
	touch $@
