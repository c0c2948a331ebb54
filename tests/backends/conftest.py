import os

import pytest

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PASSWRIGHT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
