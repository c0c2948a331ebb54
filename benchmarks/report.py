"""The report of a plan of 50,000 nodes: its size, and how long Chromium takes to open it and to answer."""

import shutil
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

import onnx
from passwright.cli import execute

NODES = 50_000
# Until the frame after the action is drawn, so that layout and painting count.
TIMED = """async (action) => {
  const start = performance.now();
  const box = document.querySelector("input[type=search]");
  if (action === "click") [...document.querySelectorAll("[role=option]")].at(-1).click();
  else { box.value = "layer"; box.dispatchEvent(new Event("input")); }
  await new Promise((drawn) => requestAnimationFrame(() => setTimeout(drawn)));
  return performance.now() - start;
}"""


def chain(partitions):
    kinds = ["Relu" if at % (NODES // partitions) else "Erf" for at in range(NODES)]
    nodes = [onnx.helper.make_node(op, [f"v{at}"], [f"v{at + 1}"], f"/layer{at}/{op}") for at, op in enumerate(kinds)]
    first, last = ([onnx.helper.make_tensor_value_info(f"v{at}", onnx.TensorProto.FLOAT, [64])] for at in (0, NODES))
    return onnx.helper.make_model(onnx.helper.make_graph(nodes, "chain", first, last))


def measure(page, partitions, folder):
    model, report = folder / "model.onnx", folder / "report.html"
    onnx.save(chain(partitions), model)
    execute(
        [
            "partition",
            str(model),
            "--backend",
            str(Path(__file__).with_name("tables") / "nnapi-ops.toml"),
            "--report",
            str(report),
        ]
    )
    start = time.perf_counter()
    page.goto(report.as_uri())
    opening = time.perf_counter() - start
    click, search = (page.evaluate(TIMED, action) for action in ("click", "search"))
    assert page.get_by_role("status").inner_text().startswith(f"{NODES:,} nodes")
    return f"| {partitions:,} | {report.stat().st_size / 1e6:.1f} | {opening:.2f} | {click:.0f} | {search:.0f} |"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        rows = [measure(browser.new_page(offline=True), partitions, Path(folder)) for partitions in (5_000, 25_000)]
    print("\n| partitions | MB | open s | click ms | search ms |", "|---" * 5 + "|", *rows, sep="\n")
