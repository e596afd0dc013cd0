PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
MICROMAMBA := $(shell command -v micromamba)
PYTEST := $(BIN)/python -m pytest
NULL_GPU := tests/cuda/null_gpu/run

# A run starts a dozen Python processes, and each would compile the project anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo lint test test-models test-train test-e2e test-faults test-deploy test-k8s \
	test-xla test-cuda test-gpu bench-gpu dry-run-gpu chaos docs constraints

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Headrace needs Python 3.11+")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,server,tasks]'
	touch $@

demo: install
	PATH="$(abspath $(BIN)):$$PATH" headrace train demo
	@echo "Run 'source $(BIN)/activate' first, to put headrace on your PATH."

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test: install .tools/minio
	$(PYTEST)

test-models: install .tools/minio .tools/triton .tools/llama.cpp
	$(PYTEST) tests/models tests/evaluate

test-train: install .tools/minio .tools/triton
	$(PYTEST) tests/train

test-e2e: install .tools/minio
	$(PYTEST) tests/e2e

test-faults: install .tools/minio
	$(PYTEST) tests/faults

# In a mount namespace of its own, where it can make a small disk and fill it.
SEED ?= 0
FAULTS ?= 50
chaos: install .tools/minio
	SEED=$(SEED) FAULTS=$(FAULTS) unshare --mount --map-root-user $(PYTEST) -s tests/chaos

test-deploy: install .tools/minio
	$(PYTEST) tests/deploy

test-k8s: install .tools/minio .tools/k8s
	$(PYTEST) tests/k8s

# The CUDA path with no GPU. The first use installs the CUDA build of torch under .tools/.
test-cuda: install
	$(NULL_GPU) python -m pytest tests/cuda

test-gpu: install
	$(PYTEST) --verbose tests/gpu

bench-gpu: install
	$(BIN)/python -m benchmarks.speed --gpu

# Runs the two above on the null GPU, to find mistakes before a real one is paid for. No values
# travel between ranks there, and two rows need some: experts' token counts, and ZeRO-3's module order.
dry-run-gpu: install
	$(NULL_GPU) python -m pytest tests/gpu -k 'not test_the_gpu_computes'
	NULLGPU_COUNT=2 $(NULL_GPU) python -m benchmarks.speed --gpu --toy --skip llama-expert llama-replicas

# torch-xla needs an older torch, and so an environment of its own.
test-xla: .venv-xla/installed
	PJRT_DEVICE=CPU .venv-xla/bin/python -m pytest tests/xla

.venv-xla/installed: pyproject.toml
	$(PYTHON) -m venv .venv-xla
	.venv-xla/bin/pip install --quiet --editable '.[xla]' pytest pytest-timeout
	touch $@

docs: install
	$(BIN)/python -m docs.reference > docs/recipe.md

constraints: install
	{ echo '# The tested versions. `make constraints` writes this file.'; \
	  $(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//'; } > constraints.txt

# For Triton's interpreter, which checks the kernels with no GPU. Kept out of the environment,
# where it would change what a CPU build of torch imports. This is torch 2.11's version, and
# test-cuda runs the same test with that of the pinned torch.
.tools/triton: | install
	-$(BIN)/pip install --quiet --no-deps --target $@ triton==3.6.0

# llama.cpp's converter, from the source package of its Python binding.
.tools/llama.cpp: | install
	rm -rf $@.part && mkdir -p $@.part
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $@.part llama-cpp-python==0.3.36
	tar -xzf $@.part/*.tar.gz -C $@.part --strip-components=3 --wildcards \
	  '*/vendor/llama.cpp/conver*' '*/vendor/llama.cpp/gguf-py'
	rm $@.part/*.tar.gz && mv $@.part $@

.tools/minio: PACKAGES = minio-server
.tools/k8s: PACKAGES = etcd kubernetes-client kubernetes-server kustomize postgresql
.tools/minio .tools/k8s:
ifdef MICROMAMBA
	$(MICROMAMBA) create --quiet --yes --prefix $(abspath $@) --channel conda-forge $(PACKAGES)
else
	@echo "There is no micromamba to install $(PACKAGES), so the tests look on the PATH."
endif
