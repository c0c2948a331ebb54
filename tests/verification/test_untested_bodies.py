"""A branch or a loop's body that no input enters is listed as untested."""

import numpy as np
import pytest
import torch
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop

import passwright as pw
from fx.programs import export
from passwright.testing import parse_model

HALVING = """[halving] {y} = Loop<body = round (int64 i, bool on, float[N] v) => (bool more, float[N] w) {{
    more = Identity(on) w = Neg(v) }}>({rounds}, , {x})"""
CHOOSING = """[choice] {y} = If<then_branch = a () => (float[N] p) {{ {then} }},
    else_branch = b () => (float[N] q) {{ q = Abs({x}) }}>({flag})"""
BODIES = {
    "loop": HALVING.format(y="y", rounds="n", x="x"),
    "loop in a branch": CHOOSING.format(y="y", x="x", flag="yes", then=HALVING.format(y="p", rounds="n", x="x")),
    "branch on a size": "size = Size(x) long = Greater(size, two) "
    + CHOOSING.format(y="y", x="x", flag="long", then="p = Neg(x)"),
    "branch in a scan": """flag = Cast<to=9>(n) y = Scan<num_scan_inputs=1, scan_output_axes=[0],
        body = row (float v) => (float w) { [choice] w = If<then_branch = a () => (float p) { p = Neg(v) },
        else_branch = b () => (float q) { q = Abs(v) }>(flag) }>(x)""",
}
NONE = {"x": np.ones(2, np.float32), "n": np.array(0)}
SOME = {"x": np.ones(3, np.float32), "n": np.array(2)}


@pytest.mark.parametrize("kind", BODIES)
def test_an_onnx_body_is_untested_until_an_input_enters_it(kind):
    model = parse_model(
        f"(float[N] x, int64 n) => (float[N] y) <bool yes = {{1}}, int64 two = {{2}}> {{ {BODIES[kind]} }}"
    )
    wanted = "the body of the Loop 'halving'" if "loop" in kind else "a branch of the If 'choice'"
    assert pw.verify(model, model, inputs=NONE).untested == (wanted,)
    assert pw.verify(model, model, inputs=[NONE, SOME]).untested == ()


def test_a_loop_in_a_function_is_seen():
    model = parse_model(f"""<ir_version: 9, opset_import: ["": 18, "own": 1]>
        g (float[N] x, int64 n) => (float[N] y) {{ y = own.Repeat(x, n) }}
        <domain: "own", opset_import: ["": 18]> Repeat (x, n) => (y) {{ {BODIES["loop"]} }}""")
    (untested,) = pw.verify(model, model, inputs=NONE).untested
    assert "the body of the Loop" in untested
    assert pw.verify(model, model, inputs=SOME).untested == ()


def shrinking(x):
    return while_loop(lambda v: v.sum() > 100, lambda v: (v / 2,), (x,))[0]


def summing(x):
    return scan(lambda total, row: (total + row, row.sin()), torch.zeros(2), x)[1]


@pytest.mark.parametrize(
    ("inner", "kind"), [(torch.sin, "while_loop"), (summing, "scan"), (lambda x: map_rows(torch.sin, x), "map")]
)
def test_a_torch_body_is_untested_until_an_input_enters_it(inner, kind):
    small, large = (torch.ones(3, 2),), (torch.full((3, 2), 50.0),)
    program = export(lambda x: shrinking(torch.cond(x.sum() > 100, lambda v: inner(v) + v, torch.cos, (x,))), *small)
    untested = " ".join(pw.verify(program, program, inputs=small).untested)
    assert f"the body of the {kind}" in untested and "a branch of the cond" in untested
    assert not any("body" in each for each in pw.verify(program, program, inputs=[small, large]).untested)


def test_a_branch_that_is_taken_by_force_is_tested():
    program = export(lambda x: torch.cond(x.sum() > 100, torch.sin, torch.cos, (x,)), x := torch.ones(3))
    assert not any("branch" in each for each in pw.verify(program, program, inputs=(x,)).untested)
