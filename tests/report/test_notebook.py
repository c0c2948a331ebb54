"""How plans, results and verdicts display in a notebook."""

from playwright.sync_api import expect

import passwright as pw
from passwright.onnx.rewriting.patterns import rule
from report.report_models import chain


@rule("Neg")
def neg_is_abs(node, op):
    return op.Abs(node.inputs[0])


def display(page, thing):
    page.set_content(thing._repr_html_())
    expect(page.locator("script, style, #forged")).to_have_count(0)
    return page.locator("body")


def test_a_plan_shows_its_lanes_its_advice_and_its_refusals(page):
    plan = pw.partition(chain("Relu", "vendor:<b id=forged>", "Relu"), pw.ops("Relu").named("npu"))
    shown = display(page, plan)
    expect(shown).to_contain_text("2 partitions on npu, with 2 of 3 nodes")
    expect(shown).to_contain_text("support vendor:<b id=forged> and 2 partitions become 1")
    on_backend, on_fallback = (lane.bounding_box() for lane in page.locator("path").all())
    assert on_backend["x"] < on_fallback["x"]
    assert on_backend["width"] > on_fallback["width"] > 0


def test_a_large_plan_displays_small():
    assert len(pw.partition(chain(*["Relu", "Erf"] * 2000), pw.ops("Relu"))._repr_html_()) < 20_000


def test_a_plan_without_nodes(page):
    expect(display(page, pw.partition(chain(), pw.ops("Relu")))).to_contain_text("0 partitions")


def test_a_result_counts_its_changes(page):
    shown = display(page, pw.Pipeline([neg_is_abs])(chain("Neg", "Erf", "Neg")))
    expect(shown).to_contain_text("The model changed, in 2 steps")
    expect(shown.locator("td")).to_have_text(["neg_is_abs", "2"])


def test_an_optimized_model_shows_its_verdict_and_what_was_left_out(page):
    model = chain("Erf", "Neg", names=["erf", "<b id=forged>\u202e"])
    shown = display(page, pw.optimize(model, passes=[neg_is_abs], on_mismatch="skip"))
    expect(shown).to_contain_text("equal")
    expect(shown).to_contain_text("left out 'neg_is_abs' at node '<b id=forged>\\u202e'")


def test_a_verdict(page):
    verdict = pw.verify(chain("Erf"), chain("Sin"))
    expect(display(page, verdict)).to_contain_text(f"fail Different: {verdict.reason}")
