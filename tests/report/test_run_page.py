"""What the page says of passes and of verification."""

import re
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
from playwright.sync_api import expect

import onnx
from decoders.tiny_decoders import multi_head
from onnx import numpy_helper
from passwright.cli import execute
from passwright.testing import parse_model
from report.report_models import chain
from support import as_proto, normal

RULES = """
from passwright.onnx import rule

@rule("Neg")
def neg_is_abs(node, op):
    return op.Abs(node.inputs[0])

@rule("Identity")
def skip_identity(node, op):
    return node.inputs[0]
"""


@pytest.fixture
def optimize(report):
    Path("rules.py").write_text(RULES)
    return lambda model, *options, status=0: report(
        "optimize", model, "-o", "out.onnx", "--plugin", "rules.py", *options, status=status
    )


def test_op_counts_passes_and_the_verdict(optimize):
    page = optimize(chain("Erf", "Identity", "Identity", "Sin"), "--passes", "dead_code,skip_identity")
    expect(page.locator("#verdict")).to_contain_text("Equal")
    expect(page.locator(".figure").first).to_have_text("4 → 2")
    expect(page.locator("#ops tbody tr").first.locator("td")).to_have_text(["Identity", "2", "0", ""])
    expect(page.locator("#passes tr", has_text="dead_code").locator("td").nth(2)).to_have_text(re.compile(r"\d m?s$"))
    expect(page.locator("#passes tr", has_text="skip_identity").locator("td").nth(1)).to_have_text("2")
    expect(page.locator("#plan")).to_have_count(0)


def test_a_mismatch_names_its_culprit_and_counts_once(optimize):
    name = "/block/<b id=forged>\u202e"
    page = optimize(chain("Erf", "Neg", names=["erf", name]), "--passes", "neg_is_abs", status=1)
    assert not Path("out.onnx").exists()
    expect(page.locator("header")).to_contain_text("No model was written")
    expect(page.locator("#verdict")).to_contain_text("'neg_is_abs' at node '/block/<b id=forged>\\u202e' from block")
    expect(page.locator("#forged")).to_have_count(0)
    text = page.locator("body").inner_text()
    assert "equal" not in text and text.count("differs in") == 1


def test_a_culprit_that_was_left_out(optimize):
    page = optimize(chain("Erf", "Neg"), "--passes", "neg_is_abs", "--on-mismatch", "skip")
    expect(page.locator("#verdict.pass")).to_contain_text("left out'neg_is_abs' at node '/layer1/Neg'")
    expect(page.locator("#verdict")).to_contain_text("generated inputs")


def test_a_long_table_opens_on_request(report):
    page = report("partition", chain(*(f"vendor:Op{number}" for number in range(12))), "-b", "npu.toml")
    expect(page.locator("#ops tbody tr:visible")).to_have_count(8)
    page.locator("#ops").get_by_text("Show 4 more").click()
    expect(page.locator("#ops tbody tr:visible")).to_have_count(12)


def test_compile_shows_the_passes_and_the_plan_of_their_result(report):
    page = report("compile", chain("Relu", "Identity", "Cos", "Neg"), "-b", "npu.toml", "-o", "out.onnx")
    expect(page.locator("#verdict")).to_contain_text("Partly placed: 1 of 3 nodes is left to the CPU")
    expect(page.locator("#passes")).to_contain_text("drop_identity")
    expect(page.get_by_role("option")).to_have_count(3)
    expect(page.locator("#details tbody tr")).to_have_count(1)


def test_approximate_results_are_not_called_equal(report):
    Path("smooth.toml").write_text('name = "smooth"\nops = "*"\nexcept = ["Erf", "Gelu"]')
    page = report(
        "compile", chain("Sin", "Erf", "Sin"), "-b", "smooth.toml", "-o", "out.onnx", "--approximate", "--range=v0=-2,2"
    )
    expect(page.locator("#verdict h2")).to_contain_text("Within budget: the error is")


def test_the_error_budget_and_the_nodes_kept_in_float32_are_shown(report):
    model = ir.to_proto(parse_model("(float[64] x) => (y) <float k = {3000}> { a = Mul(x, k) [wave] y = Sin(a) }"))
    page = report(
        "optimize", model, "-o", "out.onnx", "--precision", "float16", "--max-error", "0.01", "--range=x=-2,2"
    )
    expect(page.locator("#verdict")).to_contain_text("and 0.01 is allowed")
    expect(page.locator("#kept")).to_contain_text("wave")


def test_a_whole_build_on_the_npu_passes_and_one_without_floats_warns_with_its_cause(report):
    pytest.importorskip("onnxruntime_qnn")
    np.savez("feed.npz", v0=np.linspace(-1, 1, 64, dtype="f")[None])
    model, options = chain("MatMul", "Relu", "MatMul", "Tanh"), ["-o", "out.onnx", "--inputs", "feed.npz"]
    verdict = report("compile", chain("MatMul", "Relu"), "-b", "qnn:SM8850", *options).locator("#verdict.pass")
    for text in ("Within budget", "qnn on SM8850 (soc_model=87), emulated", "v0 float32[1, 64]", "1 sample of yours"):
        expect(verdict).to_contain_text(text)

    page = report("compile", model, "-b", "qnn:SM8635", "--precision", "float32", *options, status=1)
    expect(page.locator("#verdict.fail")).to_contain_text("SM8635 has no floats, and the node is not quantised")
    expect(page.locator("#next")).to_contain_text("quantise it")


def test_a_missed_budget_lists_the_worst_nodes_and_the_next_step(report):
    np.savez("feed.npz", v0=np.linspace(-1, 1, 64, dtype="f")[None])
    model = chain("MatMul", "Sin", "MatMul")
    model.graph.initializer.append(numpy_helper.from_array(normal(64, 64), "other"))
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(normal(64, 64) / 8, "weight"))
    model.graph.node[2].input[1] = "other"
    page = report("optimize", model, "-o", "out.onnx", "--inputs", "feed.npz", "--precision", "w4a16", status=1)
    expect(page.locator("#verdict h2")).to_contain_text("Over budget: the error is")
    expect(page.locator("#next")).to_contain_text("--precision int4")
    expect(page.locator("#causes tbody tr")).to_contain_text(["MatMul", "MatMul"])
    assert "iffer" not in page.locator("body").inner_text()


def test_a_diagnosis_has_one_culprit_advice_a_search_and_shows_an_infinite_error(report):
    text = """(float[64] x) => (y) <float k = {900}> {
        [scale] a = Mul(x, k) [square] b = Mul(a, a) [root] c = Sqrt(b) [wave] s = Sin(x) [total] y = Add(c, s) }"""
    np.savez("feed.npz", x=normal(64))
    page = report("diagnose", ir.to_proto(parse_model(text)), "--inputs", "feed.npz", "--ranked", "3")
    for said in ("Over budget: an output has NaNs, infinities", "worst node'square'", "repairs overflows"):
        expect(page.locator("#verdict")).to_contain_text(said)
    expect(page.locator("#nodes h2")).to_have_text("The worst 3 of 5 nodes")
    page.keyboard.type("/SQUA")
    expect(page.locator("#nodes tbody tr:visible td")).to_have_text(["square", "Mul", "infinite", ""])
    page.keyboard.type("sh")
    expect(page.get_by_role("status")).to_contain_text("No node matches")


def test_a_diagnosis_is_searched_like_a_plan_and_an_overflow_is_no_pass(report):
    model = ir.to_proto(
        parse_model("""(float[64] x) => (y) {
        ["/first/wave"] s = Sin(x) ["/first/scale"] a = Mul(x, x) ["/last/curve"] t = Tanh(a)
        ["/last/both"] m = Mul(s, t) ["/last/sign"] y = Neg(m) }""")
    )
    np.savez("feed.npz", x=normal(64) + 300)
    page = report("diagnose", model, "--inputs", "feed.npz", "--ranked", "1", "--max-error", "0.9", "--passes", "")
    expect(page.locator("#verdict.warning h2")).to_contain_text("Overflowing: float16 can't hold the results of 1 node")
    expect(page.locator("#next")).to_contain_text("repairs overflows")
    node, op = (page.locator(f"{each} tbody tr").first.locator("td").all_inner_texts() for each in ("#nodes", "#ops"))
    assert (node[1], node[2]) == (op[0], op[2])
    for query, said in (
        ("op:Mul", "1 node listed. 1 other node matches"),
        ("last", "3 nodes match"),
        ("op:Mull", "No node"),
    ):
        page.get_by_role("searchbox").fill(query)
        expect(page.get_by_role("status")).to_contain_text(said)


def layered(count=4):
    model = chain(*["MatMul", "Tanh"] * count)
    del model.graph.initializer[:]
    for at, node in enumerate(model.graph.node[::2]):
        model.graph.initializer.append(numpy_helper.from_array(normal(64, 64, seed=at) / 8, f"w{at}"))
        node.input[1], node.name = f"w{at}", f"/encoder/layer.{at}/attention/output/projection/dense/MatMul"
    np.savez("feed.npz", v0=normal(8, 64))
    return model


def test_a_failed_quantisation_shows_its_layers_its_plot_and_what_would_do(report):
    page = report("optimize", layered(), "-o", "out.onnx", "--inputs", "feed.npz", "--precision", "w4a16", status=1)
    expect(page.locator("#verdict")).to_contain_text(re.compile(r"would take about [\d.]+ kB of weights"))
    expect(page.locator("#layers tbody tr")).to_have_count(4)
    expect(page.locator(".formats")).to_contain_text("4-bit weights, and 16-bit activations")
    expect(page.locator("#attempts")).to_contain_text("best that was found")
    lines_of_each_word = """code => [...code.childNodes].filter(each => each.data).map(each => {
        const range = new Range(); range.selectNode(each); return range.getClientRects().length })"""
    assert set(page.locator("#layers td code").first.evaluate(lines_of_each_word)) == {1}


def test_the_plot_has_smaller_and_more_exact_models_beside_the_chosen_one(report):
    page = report(
        "optimize", layered(), "-o", "out.onnx", "--inputs", "feed.npz", "--precision", "int4", "--max-error", "0.1"
    )
    places = page.locator("#attempts circle").evaluate_all("dots => dots.map(dot => dot.cx.baseVal.value)")
    assert min(places) < int(page.locator("circle.chosen").get_attribute("cx")) < max(places)
    expect(page.locator("#attempts svg")).to_contain_text(
        re.compile("size of the weights.*error .logarithmic.*budget", re.DOTALL)
    )


def test_a_decoders_page_has_both_graphs(report):
    page = report("optimize", as_proto(multi_head()), "-o", "out.onnx", "--static-cache", "8", "--prefill", "4")
    expect(page.locator("#graph-prefill.pass h2")).to_contain_text("The prefill graph. Equal")


def test_a_projects_page_lists_each_target(report, page):
    onnx.save(layered(), "in.onnx")
    targets = (
        f'[targets."{name}"]\nprecision = "{own}"\noutput = "{own}.onnx"'
        for name, own in (("<b id=forged>", "float16"), ("small", "w4a16"))
    )
    Path("passwright.toml").write_text("\n".join(['model = "in.onnx"', 'inputs = "feed.npz"', *targets]))
    assert execute(["build", "--report", "project.html"]) == 1
    page.goto(Path("project.html").absolute().as_uri())
    expect(page.locator("#targets .level")).to_have_text(["PASS", "FAIL"])
    expect(page.locator("#target-1.fail")).to_contain_text("--precision int4")
    expect(page.locator("#forged")).to_have_count(0)
