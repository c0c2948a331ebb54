"""The vendor's package in examples/ is built, installed and used as its README says."""

import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

from support import PUBLIC_MODULES, normal, run, saved

PACKAGE = Path(__file__).parents[1] / "examples" / "acme_npu"


def test_it_uses_public_names_only():
    source = "".join(file.read_text() for file in PACKAGE.rglob("*.py"))
    used = [("passwright", name) for name in re.findall(r"\bpw\.(\w+)", source)]
    for module, name in used + re.findall(r"from (passwright\S*) import (.*)", source):
        assert module in PUBLIC_MODULES and name in importlib.import_module(module).__all__


def test_all_five_entry_points_are_found(tmp_path):
    install = [
        "install",
        "-q",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--target",
        tmp_path / "site",
        PACKAGE,
    ]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)

    def passwright(line):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        words = [sys.executable, "-m", "passwright", *line.split(), "--json"]
        return json.loads(subprocess.check_output(words, cwd=tmp_path, env=environment))

    model = saved(
        tmp_path / "in.onnx", "(float[N,3] x) => (y) { a = Abs(x) m = Mul(a, a) s = Softsign(m) y = Relu(s) }"
    )
    np.savez(tmp_path / "feed.npz", x=normal(2, 3))
    assert len(passwright("partition in.onnx -b acme_ops")["partitions"]) == 2
    compiled = passwright("compile in.onnx -b acme --passes fuse_square_of_abs,default -o out.onnx")
    assert {"fuse_square_of_abs", "softsign_as_ratio"} <= {row["name"] for row in compiled["passes"] if row["changes"]}
    ran = passwright("run out.onnx -b acme --inputs feed.npz -o out.npz")
    assert [each["backend"] for each in ran["partitions"]] == ["acme"] and not ran["fallback"]
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["y"], run(model, {"x": normal(2, 3)})[0], atol=1e-6)

    saved(tmp_path / "wide.onnx", "(double[N,3] x) => (y) { a = Abs(x) y = Mul(a, x) }")
    single = passwright("compile wide.onnx -b acme_ops --inputs feed.npz -o single.onnx")
    assert (len(single["partitions"]), {each["op"] for each in single["fallback"]}) == (1, {"Cast"})
    assert 0 < single["accuracy"]["error"] < 1e-6
