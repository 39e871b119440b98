PYTHON ?= python3
BIN := .venv/bin
# For `oldest-cuda`. The newest NumPy needs Python 3.12, so CI names one.
NEWEST_PYTHON ?= $(PYTHON)
# For `oldest`: between them, these use every library.
OLDEST_TESTS ?= cli cluster extending formats outputs released report sample sweeps text user_models
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

# For a GPU host with no network: the wheels that a usual PyTorch image lacks.
GPU_PYTHON ?= 3.12
GPU_CUDA ?= 13
DOWNLOAD := $(PYTHON) -m pip download --quiet --dest build/gpu-kit --only-binary=:all: --python-version $(GPU_PYTHON) \
	$(foreach tag,manylinux_2_28 manylinux_2_24 manylinux_2_17 manylinux2014,--platform $(tag)_x86_64)

.PHONY: demo setup test benchmarks docs lint kernels oldest oldest-cuda gpu-kit gpu-check

demo: .venv/.base
	$(BIN)/outcrop run recipes/demo.yaml

setup: .venv/.dev build/typing/outcrop

# On two cores, a third worker fills the waits for the disk. Idle threads that spin would take the cores from the others.
test:
	$(MAKE) -j2 kernels oldest-cuda lint
	OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 3 --dist worksteal

benchmarks: kernels
	$(BIN)/python benchmarks/suite.py $(ARGS)

docs: setup
	$(BIN)/python docs/reference.py
	$(BIN)/python tests/layer_table.py > docs/layers.md

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p outcrop
	PYTHONPATH=build/typing $(BIN)/lint-imports --no-cache --no-logo

kernel_modules = grep -rl --include='*.py' '^@kernel' $(1) | sort | sed 's/\.py$$//; s|/|.|g; s/^/outcrop./'
IMPORT := $(BIN)/python -c 'import importlib, sys, outcrop.pipeline.base.compile_cache as cache; \
	[*map(importlib.import_module, sys.argv[1:])]; cache.compile_imported()'

# Once, so that the test workers do not each compile them. Those that many others import come first.
kernels: setup
	$(BIN)/python -m compileall -q api pipeline stages
	$(call kernel_modules,stages/graph stages/io) | xargs $(IMPORT)
	$(call kernel_modules,stages) | xargs -n 24 -P 2 $(IMPORT)

oldest:
	PYTHON='$(PYTHON)' .ci/oldest $(OLDEST_TESTS:%=tests/test_%.py)

oldest-cuda: build/typing/outcrop
	PYTHON='$(NEWEST_PYTHON)' .ci/oldest-cuda

gpu-kit:
	rm -rf build/gpu-kit
	$(DOWNLOAD) 'pydantic<3' partd ruamel.yaml setuptools tblib tornado xxhash 'zarr<4' zict
	rm build/gpu-kit/numpy-*
	$(DOWNLOAD) --no-deps dask distributed \
		kvikio-cu$(GPU_CUDA)==26.10.0 libkvikio-cu$(GPU_CUDA)==26.10.0 'rapids-logger==0.3.*'

gpu-check:
	PYTHON='$(PYTHON)' .ci/gpu-check

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	touch $@

# pip would compile on one core. Like pip, this passes over files that are not Python 3.
# It also leaves out large folders of which little or nothing is imported.
.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[dev]' --no-compile
	-$(BIN)/python -m compileall -qq -j0 -x '/(tests|fontTools|moto|mypyc?|sympy/physics|testing/_internal)/' .venv/lib
	touch $@ .venv/.base

# mypy and editors cannot follow setuptools' package-dir mapping, so they get the installed names as links.
build/typing/outcrop: $(wildcard api/*.py)
	mkdir -p $@
	ln -sf $(addprefix ../../../,$^ pipeline stages) $@
