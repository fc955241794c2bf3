PYTHON ?= python3

.PHONY: demo test test-long lint docs bench

demo: .venv-demo/installed
	.venv-demo/bin/batchwell demo

# These train models, compile kernels afresh or fill memory.
LONG_TESTS = tests/test_examples.py tests/native/test_kernel_cache.py tests/plugin \
	$(addprefix tests/loader/test_,product.py scale.py out_of_core.py)

# Many tests start Python, so the source is compiled once, even where Python itself writes no bytecode.
test: .venv/installed
	.venv/bin/python -m compileall -q src
	.venv/bin/pytest -q -n 2 --dist worksteal $(addprefix --ignore=,$(LONG_TESTS) tests/fuzz tests/test_ray.py)

# The fuzzers run apart, with Numba's bounds checks on and so with compiled kernels of their own.
# Ray's tests run apart too, in a network namespace that has loopback alone.
test-long: .venv/installed
	.venv/bin/python -m compileall -q src
	.venv/bin/pytest -q -n 2 --dist worksteal $(LONG_TESTS)
	NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=.venv/checked-kernels .venv/bin/pytest -q -n 2 tests/fuzz
	.venv/bin/python -m benchmarks.local_ray -m pytest -q tests/test_ray.py

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

docs: .venv/installed
	.venv/bin/python docs/assemble.py
	.venv/bin/zensical build --clean --strict

bench: .venv/installed
	.venv/bin/pip install --quiet --editable ".[bench]"
	.venv/bin/python -m benchmarks $(ROWS)

.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable .
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable ".[dev]"
	touch $@
