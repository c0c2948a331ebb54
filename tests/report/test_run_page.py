"""What the page says of passes and of verification."""

import re
from pathlib import Path

import onnx_ir as ir
import pytest
from playwright.sync_api import expect

from passwright.testing import parse_model
from report.report_models import chain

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
    expect(page.locator("#verdict")).to_contain_text("Results are equal")
    expect(page.locator(".figure").first).to_have_text("4 → 2")
    expect(page.locator("#ops tbody tr").first.locator("td")).to_have_text(["Identity", "2", "0", ""])
    expect(page.locator("#passes tr", has_text="dead_code").locator("td").nth(2)).to_have_text(re.compile(r"\d m?s$"))
    expect(page.locator("#passes tr", has_text="skip_identity").locator("td").nth(1)).to_have_text("2")
    expect(page.locator("#plan")).to_have_count(0)


def test_a_mismatch_names_its_culprit(optimize):
    name = "/block/<b id=forged>\u202e"
    page = optimize(chain("Erf", "Neg", names=["erf", name]), "--passes", "neg_is_abs", status=1)
    assert not Path("out.onnx").exists()
    expect(page.locator("header")).to_contain_text("No model was written")
    expect(page.locator("#verdict")).to_contain_text("Results differ")
    expect(page.locator(".culprit h2")).to_have_text("Culprit: neg_is_abs")
    expect(page.locator(".culprit dd")).to_contain_text(["/block/<b id=forged>\\u202e", "block"])
    expect(page.locator("#forged")).to_have_count(0)
    assert "equal" not in page.locator("body").inner_text()


def test_a_culprit_that_was_left_out(optimize):
    page = optimize(chain("Erf", "Neg"), "--passes", "neg_is_abs", "--on-mismatch", "skip")
    expect(page.locator("#verdict")).to_contain_text("Results are equal, with 1 step left out")
    expect(page.locator(".culprit h2")).to_have_text("Left out: neg_is_abs")
    expect(page.locator(".culprit dt").last).to_have_text("Had it run")


def test_an_unverified_run_never_looks_verified(optimize):
    expect(optimize(chain("Erf"), "--no-verify").locator("#verdict")).to_contain_text("Not verified")
    expect(optimize(chain("vendor:Secret")).locator("#verdict")).to_contain_text("inconclusive")


def test_a_long_table_opens_on_request(report):
    page = report("partition", chain(*(f"vendor:Op{number}" for number in range(12))), "-b", "npu.toml")
    expect(page.locator("#ops tbody tr:visible")).to_have_count(8)
    page.locator("#ops").get_by_text("Show 4 more").click()
    expect(page.locator("#ops tbody tr:visible")).to_have_count(12)


def test_compile_shows_the_passes_and_the_plan_of_their_result(report):
    page = report("compile", chain("Relu", "Identity", "Cos", "Neg"), "-b", "npu.toml", "-o", "out.onnx")
    expect(page.locator("#verdict")).to_contain_text("Results are equal")
    expect(page.locator("#passes")).to_contain_text("drop_identity")
    expect(page.get_by_role("option")).to_have_count(3)
    expect(page.locator("#details tbody tr")).to_have_count(1)


def test_approximate_results_are_not_called_equal(report):
    Path("smooth.toml").write_text('name = "smooth"\nops = "*"\nexcept = ["Erf", "Gelu"]')
    page = report(
        "compile", chain("Sin", "Erf", "Sin"), "-b", "smooth.toml", "-o", "out.onnx", "--approximate", "--range=v0=-2,2"
    )
    expect(page.locator("#verdict strong")).to_have_text("Results are approximate")


def test_the_error_budget_and_the_nodes_kept_in_float32_are_shown(report):
    model = ir.to_proto(parse_model("(float[64] x) => (y) <float k = {3000}> { a = Mul(x, k) [wave] y = Sin(a) }"))
    page = report(
        "optimize", model, "-o", "out.onnx", "--precision", "float16", "--max-error", "0.01", "--range=x=-2,2"
    )
    expect(page.locator("#verdict")).to_contain_text("within the budget of 0.01")
    expect(page.locator("#kept")).to_contain_text("wave")
