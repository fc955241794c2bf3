PYTHON ?= python3

.PHONY: demo test lint docs bench

demo: .venv-demo/installed
	.venv-demo/bin/batchwell demo

# The fuzzers run apart, with Numba's bounds checks on and so with compiled kernels of their own.
# Ray's tests run apart too, in a network namespace that has loopback alone.
# Many tests start Python, so the source is compiled once, even where Python itself writes no bytecode.
test: .venv/installed
	.venv/bin/python -m compileall -q src
	.venv/bin/pytest -q -n 2 --dist worksteal --ignore tests/fuzz --ignore tests/test_ray.py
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
