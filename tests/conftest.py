import gc
import importlib
import os
import sys

import pytest
from hypothesis import HealthCheck, settings

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
# The workers fill the cores, so the threads of a library would only spin.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
# Inductor would otherwise compile test programs and a header, which takes longer than the tests' own kernels.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = os.environ["TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS"] = "0"
gc.set_threshold(50_000, 20, 20)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--fuzz-rounds", type=int, default=60, help="how many mutants each ONNX rule is tried on")


def pytest_collection_finish():
    if "torch" in sys.modules and sys.modules["torch"].__version__.startswith("2.13."):
        importlib.import_module("torch_shortcuts").remember_what_torch_recomputes()
    gc.freeze()  # or each full collection would walk all of torch


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache") / "passwright"
    monkeypatch.setenv("PASSWRIGHT_CACHE", str(folder))
    return folder
