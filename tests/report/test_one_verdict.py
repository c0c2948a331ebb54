"""The terminal, the JSON, the page, the notebook and the exit status agree, for each kind of outcome."""

import json
import typing
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

import passwright as pw
from passwright.api.outcome import Kind
from passwright.testing import parse_model
from report.report_models import chain
from support import as_proto, command, normal

PLAIN, SECRET = chain("Relu", "Erf", "Neg"), chain("vendor:Secret")
WRONG = "from passwright.onnx import rule\n@rule('Neg')\ndef wrong(node, op):\n    return op.Abs(node.inputs[0])"
GROWING = parse_model(
    "(float[1,8] x, float[1,8] sum) => (y, float[1,8] next) { a = Abs(x) next = Add(sum, a) y = Sqrt(next) }"
)
OPTIMIZE = "optimize -o out.onnx --precision"
CASES = [
    ("equal", "pass", 0, PLAIN, "optimize -o out.onnx"),
    ("equal", "pass", 0, chain("Relu", "Neg"), "compile -o out.onnx -b npu.toml"),
    ("within_budget", "pass", 0, PLAIN, "optimize -o out.onnx --precision float16 --range v0=-2,2"),
    ("placed", "pass", 0, chain("Relu", "Neg"), "partition -b npu.toml"),
    ("partly_placed", "warning", 0, PLAIN, "compile -o out.onnx -b npu.toml"),
    (
        "unproven",
        "warning",
        0,
        chain("MatMul"),
        "optimize -o out.onnx --precision int8 --range v0=-2,2 --metric top1=0.9",
    ),
    ("unverified", "warning", 0, PLAIN, "optimize -o out.onnx --no-verify"),
    ("inconclusive", "warning", 0, SECRET, "optimize -o out.onnx"),
    ("inconclusive", "fail", 3, SECRET, "optimize -o out.onnx --strict"),
    ("different", "fail", 1, PLAIN, "optimize -o out.onnx --plugin wrong.py --passes wrong"),
    ("over_budget", "fail", 1, chain("MatMul", "Sin"), "optimize -o out.onnx --precision w8a8 --range v0=-2,2"),
    ("not_placed", "fail", 1, PLAIN, "compile -o out.onnx -b npu.toml --require-all"),
    ("not_placed", "fail", 1, PLAIN, "partition -o out.onnx -b npu.toml --require-all"),
    (
        "not_quantised",
        "warning",
        0,
        as_proto(parse_model("(int64[4] x) => (y) { y = Neg(x) }")),
        f"{OPTIMIZE} int8 --range x=0,9",
    ),
    ("short_lived", "warning", 0, as_proto(GROWING), f"{OPTIMIZE} float16 --inputs feed.npz --state next=sum"),
    ("out_of_time", "fail", 1, PLAIN, "optimize -o out.onnx --time-limit 1e-9"),
]


def test_each_kind_has_a_case():
    """Two are tested elsewhere: one takes a compiler that always fails, and only `diagnose` gives the other."""
    assert {"not_compiled", "overflowing", *(kind for kind, *_ in CASES)} == set(typing.get_args(Kind))


@pytest.mark.parametrize(("kind", "level", "status", "model", "line"), CASES, ids=[each[0] for each in CASES])
def test_all_say_the_same(report, capsys, kind, level, status, model, line):
    Path("wrong.py").write_text(WRONG)
    np.savez("feed.npz", x=normal(1, 8), sum=np.zeros((1, 8), np.float32))
    name, *options = line.split()
    page = report(name, model, *options, "--json", status=status)
    verdict = json.loads(capsys.readouterr().out)["verdict"]
    assert (verdict["kind"], verdict["level"], Path("out.onnx").exists()) == (kind, level, not status and "-o" in line)
    assert (verdict["next_step"] is None) == (level == "pass")
    expect(page.locator(f"#verdict.{level} h2")).to_have_text(verdict["text"])
    expect(page.locator("#next")).to_have_text([verdict["next_step"]] if verdict["next_step"] else [])
    printed = command(capsys, name, "model.onnx", *options)
    assert (printed.status, printed.out.splitlines()[0]) == (status, f"{level.upper()}  {verdict['text']}")


def test_results_and_errors_carry_the_outcome_into_a_notebook(page):
    with pytest.raises(pw.BudgetError) as raised:
        pw.optimize(chain("MatMul", "Sin"), precision="w8a8", ranges={"v0": (-2, 2)})
    result = pw.optimize(PLAIN)
    page.goto("about:blank")  # a report's policy would refuse the styles
    for shown, outcome in (result, result.outcome), (raised.value.outcome, raised.value.outcome):
        page.set_content(shown._repr_html_())
        expect(page.locator("p").first).to_have_text(f"{outcome.level} {outcome.verdict}")
    assert (result.outcome.kind, raised.value.outcome.kind) == ("equal", "over_budget")
