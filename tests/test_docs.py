"""Every example in the manual runs.

The blocks of a page run in order, in a folder that holds model.onnx and feed.npz. A block whose first line is
a comment with a file's name is saved as that file. A command must exit with 0, or as its comment says.
"""

import re
import shlex
import subprocess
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


def published(capsys, line):
    """Run a command of the manual that downloads a model. The test above passes over its block."""
    printed = command(capsys, *shlex.split(line)[1:])
    if printed.status == 2 and "cannot fetch" in printed.err:
        pytest.skip("the model can't be downloaded")
    assert printed.status == 0, printed.out + printed.err
    return printed.out


def test_the_guide_takes_a_published_model_to_the_npu(tmp_path, monkeypatch, capsys):
    pytest.importorskip("onnxruntime_qnn")
    monkeypatch.chdir(tmp_path)
    Path("lines.txt").write_text("An NPU computes in float16.\nOr in integers.\n")
    (line,) = re.findall(r"^passwright .*MiniLM.*", (ROOT / "docs/guide.md").read_text(), re.MULTILINE)
    printed = published(capsys, line)
    assert printed.startswith("PASS") and "1 partition on qnn" in printed


def test_a_published_decoder_generates_text(tmp_path, monkeypatch, capsys):
    text = (ROOT / "docs/decoders.md").read_text()
    monkeypatch.chdir(tmp_path)
    Path("prompts.txt").write_text("Once upon a time\n")
    (optimising,) = re.findall(r"^passwright optimize .*", text, re.MULTILINE)
    assert published(capsys, optimising).startswith("PASS")
    (generating,) = re.findall(r"^```python3\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    exec(generating, {})
    assert capsys.readouterr().out.startswith("The capital of France is the capital of")


def test_the_readme_leads_with_the_command_of_the_demo():
    """It takes minutes, so it runs as `make demo`, and not here."""
    shown = re.search(r"^\$ (passwright compile .*) -o", (ROOT / "README.md").read_text(), re.MULTILINE)[1]
    planned = subprocess.check_output(["make", "--dry-run", "demo"], cwd=ROOT, text=True)
    assert shown in planned.replace('"', "")


@pytest.mark.parametrize("file", generated_docs.PAGES)
def test_generated_pages_are_up_to_date(file):
    assert (generated_docs.DOCS / file).read_text() == generated_docs.PAGES[file]()
