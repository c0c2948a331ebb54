"""Every example in the manual runs.

The blocks of a page run in order, in a folder that holds model.onnx and feed.npz. A block whose first line is
a comment with a file's name is saved as that file. A command must exit with 0, or as its comment says.
"""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import generated_docs
from support import command, normal, saved

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
MODEL = """(float[N,4] x) => (float[N,4] y)
    <float[4,4] w = {1, 0, 2, 0, 0, -1, 0, 1, 0.5, 0, 1, 0, 0, 1, 0, -2}, float[4] b = {0.1, 0.2, 0.3, 0.4}> {
    ["/encoder/Gemm"] g = Gemm(x, w, b) ["/encoder/Relu"] r = Relu(g) ["/encoder/Erf"] e = Erf(r)
    ["/head/Neg"] n = Neg(e) ["/head/Add"] y = Add(n, g) }"""


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_lead_somewhere(page, tmp_path, monkeypatch, capsys):
    text = page.read_text()
    for link in re.findall(r"\]\((?!https:)([^)#]+)", text):
        assert (page.parent / link).exists()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PASSWRIGHT_CACHE", str(tmp_path / "cache"))
    script = {"__name__": "__main__"}
    saved("model.onnx", MODEL)
    np.savez("feed.npz", x=normal(3, 4))
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if file := re.match(r"# ([\w.]+\.\w+)\n", block):
            Path(file[1]).write_text(block)
        if language == "python":
            exec(compile(block, str(page), "exec"), script)
        for line in re.findall(r"^passwright (.*)", block, re.MULTILINE) if language == "sh" else ():
            printed = command(capsys, *shlex.split(line, comments=True))
            assert printed.status == int((re.findall(r"# exits with (\d)", line) or [0])[0]), f"{line}\n{printed.err}"


def test_the_guide_takes_a_published_model_to_the_npu(tmp_path):
    """Its blocks are marked so that the test above passes over them, as they download a model."""
    pytest.importorskip("onnxruntime_qnn")
    text = (ROOT / "docs/guide.md").read_text().replace("\\\n", "")
    fetching, running, sampling = re.findall(r"^```python3\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    compiling, quantising = re.findall(r"^passwright .*", text, re.MULTILINE)
    fetched = subprocess.run([sys.executable, "-c", fetching], cwd=tmp_path, capture_output=True, text=True)
    if "huggingface_hub.errors" in fetched.stderr:
        pytest.skip("the model can't be downloaded")
    assert fetched.returncode == 0, fetched.stderr
    printed = subprocess.check_output([sys.executable, "-m", *shlex.split(compiling)], cwd=tmp_path, text=True)
    assert "1 partition on qnn" in printed
    for script in (running, sampling):
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    printed = subprocess.check_output([sys.executable, "-m", *shlex.split(quantising)], cwd=tmp_path, text=True)
    assert "1 partition on qnn" in printed
    assert (tmp_path / "minilm.int.onnx").stat().st_size < 0.5 * (tmp_path / "minilm.onnx").stat().st_size


def test_a_published_decoder_generates_text(tmp_path):
    text = (ROOT / "docs/decoders.md").read_text()
    (name,) = re.findall(r"^python examples/export_decoder.py (.*)", text, re.MULTILINE)
    exporting = [sys.executable, ROOT / "examples/export_decoder.py", name]
    exported = subprocess.run(exporting, cwd=tmp_path, capture_output=True, text=True)
    if "huggingface_hub.errors" in exported.stderr:
        pytest.skip("the model can't be downloaded")
    assert exported.returncode == 0, exported.stderr
    (optimising,) = re.findall(r"^passwright optimize .*", text, re.MULTILINE)
    subprocess.run([sys.executable, "-m", *shlex.split(optimising)], cwd=tmp_path, check=True)
    (generating,) = re.findall(r"^```python3\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    printed = subprocess.check_output([sys.executable, "-c", generating], cwd=tmp_path, text=True)
    assert printed.startswith("The capital of France is the capital of")


@pytest.mark.parametrize("file", generated_docs.PAGES)
def test_generated_pages_are_up_to_date(file):
    assert (generated_docs.DOCS / file).read_text() == generated_docs.PAGES[file]()
