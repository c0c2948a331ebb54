import shutil
import subprocess
import sys

import numpy as np
import pytest

import onnx
from support import COREML_OPS, NNAPI_OPS, assert_same_results, command, normal, op_types, saved, weighty_model

MODEL = """(float[N,4] x) => (y) <float e = {1e-9}, float[4] w = {1, 2, 3, 4}> {
    i = Identity(x) [scale] m = Mul(i, w) [relu] r = Relu(m) [guard] s = Add(r, e) [log] l = Log(s)
    [erf] f = Erf(l) [tanh] t = Tanh(f) [recip] c = Reciprocal(t) [last] y = Sigmoid(c) }"""
PLUGIN = """
from passwright.onnx import rule

print("loaded")

@rule("Add")
def drop_tiny(node, op):
    return node.inputs[0] if abs(op.array(node.inputs[1])).max() < 1e-8 else None

def show_log(model):
    model.graph.node("erf").op_type = "Neg"
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved("m.onnx", MODEL)
    saved(
        "log.onnx", MODEL.replace("Erf(l)", "Neg(l)").replace("Tanh(f)", "Abs(f)").replace("Reciprocal(t)", "Sqrt(t)")
    )
    (tmp_path / "plugin.py").write_text(PLUGIN)
    return tmp_path


def test_compile(capsys):
    printed = command(capsys, "compile", "m.onnx", "--backend", NNAPI_OPS, "-o", "out.onnx")
    assert printed.status == 0
    for said in ("2 partitions on nnapi", "Erf is not listed: erf", "results    equal on", "wrote out.onnx"):
        assert said in printed.out
    nodes = onnx.load("out.onnx").graph.node
    assert [node.domain for node in nodes] == ["passwright.nnapi", "", "passwright.nnapi"]
    assert_same_results("m.onnx", "out.onnx", {"x": normal(5, 4)})


def test_optimize_json(capsys):
    np.savez("feed.npz", x=normal(2, 4).astype(float))
    document = command(capsys, "optimize", "m.onnx", "-o", "m.onnx", "--inputs", "feed.npz", "--check", "--json").json
    assert (document["nodes"], document["verification"]["outcome"]) == ({"before": 9, "after": 8}, "equal")
    assert {"name": "drop_identity", "changes": 1, "seconds": None} in document["passes"]
    assert "Identity" not in op_types(onnx.load("m.onnx"))


def test_skip_and_diff(capsys):
    assert "-  i = Identity(x)" in command(capsys, "optimize", "m.onnx", "-o", "out.onnx", "--diff").err
    command(capsys, "optimize", "m.onnx", "-o", "out.onnx", "--skip", "drop_identity", "--no-verify")
    assert "Identity" in op_types(onnx.load("out.onnx"))


def test_partition_leaves_the_graph_as_given_and_a_saved_plan_applies(capsys, folder):
    words = "partition", "m.onnx", "--json"
    document = command(
        capsys, *words, "-b", NNAPI_OPS, "--exclude", "last", "--save-plan", "p.json", "-o", "a.onnx"
    ).json
    assert [partition["nodes"] for partition in document["partitions"]] == [
        ["i", "scale", "relu", "guard", "log"],
        ["tanh"],
    ]
    assert document["ranking"] == [{"ops": ["Erf"], "partitions": 1, "nodes": 1}]
    assert command(capsys, *words, "--plan", "p.json", "-o", "b.onnx").json["fallback"] == document["fallback"]
    assert (folder / "a.onnx").read_bytes() == (folder / "b.onnx").read_bytes()
    both = command(capsys, *words, "-b", NNAPI_OPS, "-b", COREML_OPS).json
    assert (both["coverage"], both["lower_bound"], len(both["partitions"])) == (1, 5, 5)


def test_a_mismatch_writes_no_model_and_leaves_a_reproducer_that_replays(capsys, folder):
    words = "optimize", "log.onnx", "-o", "out.onnx", "--plugin", "plugin.py", "--passes", "default,drop_tiny", "--json"
    printed = command(capsys, *words, "--reproducer", "bug")
    assert (printed.status, printed.json["culprit"]) == (1, {"step": "drop_tiny", "node": "guard"})
    assert not (folder / "out.onnx").exists()
    assert op_types(onnx.load("bug/model.onnx")) == ["Add", "Log"]
    shutil.move("bug", "moved")
    assert command(capsys, "replay", "moved", "--plugin", "plugin.py").status == 1
    assert "unknown pass 'drop_tiny'" in command(capsys, "replay", "moved").err

    printed = command(capsys, *words, "--on-mismatch", "skip")
    assert (printed.status, printed.json["verification"]["outcome"]) == (0, "equal")
    assert "Add" in op_types(onnx.load("out.onnx"))
    (folder / "plugin.py").write_text(PLUGIN.replace("< 1e-8", "== 0"))
    assert command(capsys, "replay", "moved", "--plugin", "plugin.py").status == 0


def test_a_plugin_function_is_a_pass_and_pipeline_text_may_be_a_file(capsys, folder):
    (folder / "passes.txt").write_bytes(b"\xef\xbb\xbfdead_code,\r\nshow_log\r\n")
    printed = command(
        capsys, "optimize", "m.onnx", "-o", "o.onnx", "--plugin", "plugin.py", "--passes", "@passes.txt", "--json"
    )
    assert printed.json["culprit"] == {"step": "show_log", "node": "erf"}


def test_the_three_outcomes(capsys):
    saved("nan.onnx", "(float[3] x) => (y) { e = Exp(x) n = Neg(e) y = Sqrt(n) }")
    assert command(capsys, "verify", "m.onnx", "m.onnx").status == 0
    different = command(capsys, "verify", "m.onnx", "log.onnx", "--json")
    assert (different.status, different.json["first_node"]) == (1, "erf")
    assert command(capsys, "verify", "nan.onnx", "nan.onnx").status == 3
    unproven = command(capsys, "optimize", "nan.onnx", "-o", "out.onnx")
    assert (unproven.status, unproven.out.startswith("WARNING  Inconclusive")) == (0, True)
    assert op_types(onnx.load("out.onnx")) == ["Exp", "Neg", "Sqrt"]


def graph_bytes(body):
    text = f'<ir_version: 9, opset_import: ["" : 18]> g (float[2] x) => (float[2] y) {{ {body} }}'
    return onnx.parser.parse_model(text).SerializeToString()


BAD_MODELS = {
    "No such file": None,
    "is empty": b"",
    "truncated": weighty_model().SerializeToString()[:20_000],
    "not an ONNX model": b"<html>Not found</html>",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "cycle: a -> y -> a": graph_bytes("a = Add(x, y) y = Neg(a)"),
    "reads 'ghost', which nothing defines": graph_bytes("y = Add(x, ghost)"),
    "nothing defines the output 'y'": graph_bytes("z = Neg(x)"),
    "malformed": graph_bytes("y = Neg(x) y = Abs(x)"),
}


def assert_refused(printed, cause, folder):
    assert (printed.status, printed.out, len(printed.err.splitlines())) == (2, "", 1)
    assert cause in printed.err
    assert (folder / "old.onnx").read_text() == "kept"


@pytest.mark.parametrize("cause", BAD_MODELS)
@pytest.mark.parametrize("name", ["compile", "optimize", "partition"])
def test_a_bad_model(capsys, folder, name, cause):
    (folder / "old.onnx").write_text("kept")
    if BAD_MODELS[cause] is not None:
        (folder / "bad.onnx").write_bytes(BAD_MODELS[cause])
    assert_refused(command(capsys, name, "bad.onnx", "-b", NNAPI_OPS, "-o", "old.onnx"), cause, folder)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("lost.onnx", "lost.bin is missing"),
        ("short.onnx", "short.bin is truncated"),
        ("m.onnx --passes defualt", "did you mean 'default'"),
        ("m.onnx --skip inlin", "did you mean 'inline'"),
        ("m.onnx -b broken.toml", "the table broken.toml is broken"),
        ("m.onnx -o missing/out.onnx", "there is no folder missing"),
        ("m.onnx -o .", "it is a folder"),
        ("m.onnx -o out.pt2", "only compile converts"),
        ("m.onnx --report m.onnx", "two different files"),
        ("m.onnx --plugin broken.toml", "does not load: SyntaxError"),
        ("m.onnx --inputs m.onnx", "not an .npz file"),
        ("m.onnx --shape z=1", "no input of the model"),
        ("m.onnx --reproducer .", "not an empty folder"),
        ("m.onnx --approximate", "name one"),
    ],
)
def test_bad_arguments(capsys, folder, words, cause):
    (folder / "old.onnx").write_text("kept")
    (folder / "broken.toml").write_text("ops = [")
    for name in ("lost", "short"):
        onnx.save(weighty_model(), f"{name}.onnx", save_as_external_data=True, location=f"{name}.bin")
    (folder / "lost.bin").unlink()
    (folder / "short.bin").write_bytes(bytes(100))
    assert_refused(command(capsys, "optimize", "-o", "old.onnx", *words.split()), cause, folder)


def test_with_json_an_error_is_an_object_too(capsys):
    assert "No such file" in command(capsys, "verify", "a.onnx", "b.onnx", "--json").json["error"]
    assert "Missing option" in command(capsys, "optimize", "m.onnx", "--json").json["error"]


def test_names_from_the_model_stay_text(capsys):
    model = onnx.load("m.onnx")
    model.graph.node[5].name = "\x1b[2J[bold]x\nwrote evil"
    onnx.save(model, "m.onnx")
    printed = command(capsys, "partition", "m.onnx", "-b", NNAPI_OPS)
    assert "\\x1b[2J[bold]x\\nwrote evil" in printed.out


def test_python_m_is_the_command_and_gives_the_same_bytes_in_every_process(folder):
    for seed in "12":
        words = [
            sys.executable,
            "-m",
            "passwright",
            "compile",
            "m.onnx",
            "-b",
            COREML_OPS,
            "-o",
            f"{seed}.onnx",
            "--no-verify",
        ]
        subprocess.run(words, check=True, env={"PYTHONHASHSEED": seed})
    assert (folder / "1.onnx").read_bytes() == (folder / "2.onnx").read_bytes()
