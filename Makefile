# Each target sets up what it needs. MODEL and BACKEND choose what the demo compiles, and for what.
PYTHON ?= python3

.PHONY: demo test lint bench

demo: .venv-demo/ready
	.venv-demo/bin/python examples/demo.py $(if $(BACKEND),--backend "$(BACKEND)") $(if $(MODEL),"$(MODEL)")

test: .venv/ready
	.venv/bin/python -m pytest -q -n 2

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/lint-imports --no-logo
	.venv/bin/mypy

bench: .venv/ready
	.venv/bin/pip install -q -e ".[bench]"
	.venv/bin/python benchmarks/corpus.py build/corpus
	.venv/bin/python benchmarks/optimizers.py build/corpus
	.venv/bin/python benchmarks/partitions.py build/corpus

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install -q -e ".[demo]"
	touch $@

# torch comes first and pinned, so that nothing else pulls in another build of it.
.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -q torch==2.13.0
	.venv/bin/pip install -q -e ".[torch,openvino,test]"
	touch $@
