BIN := .venv/bin
# uv provides Python 3.12, the only version that OpenTPS installs on. Without uv, any python3 can install it.
UV := $(or $(shell command -v uv),build/uv/bin/uv)
XVFB := $(if $(shell command -v xvfb-run),xvfb-run --auto-servernum --server-args='-screen 0 1400x1000x24')

.PHONY: install demo test test-core test-gui test-benchmarks test-demo lint manual

install: .venv/installed

build/uv/bin/uv:
	python3 -m venv build/uv
	build/uv/bin/pip install --quiet --constraint constraints.txt uv

.venv/installed: pyproject.toml constraints.txt | $(UV)
	$(UV) venv --quiet --allow-existing
	$(UV) pip install --quiet --python .venv --compile-bytecode --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	rm -rf build/demo
	$(BIN)/stfrue demo --out build/demo

# The test processes keep all cores busy, so their libraries need no threads. Their subprocesses share cached bytecode.
test: install
	$(BIN)/python -m tests.warm_caches
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(MAKE) --jobs=2 --keep-going --output-sync=target test-core test-gui

test-core: install
	$(BIN)/pytest --numprocesses=2 --dist=loadfile

test-gui: install
	$(XVFB) $(BIN)/pytest tests/gui

test-benchmarks: install
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses=2 --dist=loadfile tests/benchmark_smoke

test-demo: demo
	$(BIN)/pytest tests/demo

manual: install
	$(BIN)/mkdocs build

lint: install manual
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/lint-imports
