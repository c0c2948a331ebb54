# Each target sets up what it needs. MODEL, BACKEND and INPUTS choose what the demo compiles.
PYTHON ?= python3
MODEL ?= hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english
BACKEND ?= qnn:SM8635
INPUTS ?= examples/reviews.txt
# Packages are installed uncompiled, so each process would compile them anew if it could not cache that.
unexport PYTHONDONTWRITEBYTECODE
TESTS ?= tests/api tests/cli tests/fx tests/integrations tests/released tests/verification
TEST_TOOLS = hypothesis pytest pytest-xdist transformers

.PHONY: demo test lint rknn bench test-versions

demo: .venv-demo/ready
	mkdir -p build
	.venv-demo/bin/passwright compile "$(MODEL)" -b "$(BACKEND)" --inputs "$(INPUTS)" -o build/demo.onnx --report build/demo.html

test: .venv/ready
	.venv/bin/python -m pytest -q -rs -n 2 --dist worksteal

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/lint-imports --no-logo
	.venv/bin/mypy

# Rockchip's toolkit pins old versions, so it gets a Python of its own. `make test` uses it once it is there.
rknn: .venv-rknn/ready
	@echo "export PASSWRIGHT_RKNN_PYTHON=$(CURDIR)/.venv-rknn/bin/python"

bench: .venv/ready
	.venv/bin/pip install -q -e ".[bench]"
	.venv/bin/python benchmarks/models/corpus.py build/corpus
	.venv/bin/python benchmarks/optimizers.py build/corpus
	.venv/bin/python benchmarks/partitions.py build/corpus

# The oldest and the newest versions that we support. It needs micromamba, and downloads several GB.
test-versions: .venv-oldest/ready .venv-newest/ready
	.venv-oldest/bin/python -m pytest -q -n 2 $(TESTS)
	.venv-newest/bin/python -m pytest -q -n 2 $(TESTS)

# pip's builds of older torch bring CUDA with them, and conda-forge's don't.
.venv-oldest/ready:
	micromamba create -q -y -p ./.venv-oldest -c conda-forge python=3.11 pip pytorch-cpu=2.9
	.venv-oldest/bin/pip install -q onnxruntime==1.22.0 onnx==1.18.0 -e ".[torch,openvino]" $(TEST_TOOLS)
	touch $@

.venv-newest/ready:
	$(PYTHON) -m venv .venv-newest
	.venv-newest/bin/pip install -q --no-compile -e ".[torch,openvino]" $(TEST_TOOLS)
	touch $@

.venv-rknn/ready:
	$(PYTHON) -m venv .venv-rknn
	.venv-rknn/bin/pip install -q --no-compile torch==2.13.0 numpy==1.26.4 protobuf==4.25.4 onnx==1.18.0 onnxruntime psutil \
	  ruamel.yaml scipy tqdm 'opencv-python-headless<4.12' fast-histogram 'setuptools<81'
	.venv-rknn/bin/pip install -q --no-compile --no-deps rknn-toolkit2==2.5.0
	touch $@

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install -q --no-compile torch==2.13.0
	.venv-demo/bin/pip install -q --no-compile -e ".[torch,hf,qnn]"
	touch $@

# torch comes first and pinned, and ExecuTorch without its dependencies, so that nothing pulls in another torch.
# Most of what is installed is never imported, so it is not compiled ahead.
.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -q --no-compile torch==2.13.0
	.venv/bin/pip install -q --no-compile -e ".[torch,openvino,ray,test]"
	.venv/bin/pip install -q --no-compile --no-deps executorch==1.4.1 torchao==0.18.0
	touch $@
