import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

import onnx
from passwright.cli import execute

NO_BACKGROUND_NETWORKING = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


@pytest.fixture(scope="module")
def browser():
    """One a module, as Playwright holds the thread's event loop for as long as it runs."""
    chromium = shutil.which("chromium")
    if chromium is None:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("the report is tested in a real browser, and there is no chromium on PATH")
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=chromium, args=NO_BACKGROUND_NETWORKING)
        yield launched
        launched.close()


@pytest.fixture
def complaints():
    """Script errors, policy violations and requests. Any that is left fails the test."""
    seen = []
    yield seen
    assert seen == []


@pytest.fixture
def page(browser, complaints):
    opened = browser.new_page(viewport={"width": 1200, "height": 900}, offline=True)
    opened.on("pageerror", lambda error: complaints.append(str(error)))
    opened.on("console", lambda message: complaints.append(message.text))
    opened.on("request", lambda request: request.is_navigation_request() or complaints.append(request.url))
    yield opened
    opened.close()


@pytest.fixture
def report(page, tmp_path, monkeypatch):
    """Runs a command on a model, and opens its report. The tables `npu.toml` and `gpu.toml` are at hand."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "npu.toml").write_text('name = "npu"\nops = ["Relu", "Neg", "MatMul", "Identity"]')
    (tmp_path / "gpu.toml").write_text('name = "gpu"\nops = ["Sin"]')

    def run(command, model, *options, status=0, file="model.onnx"):
        onnx.save(model, file)
        assert execute([command, file, *options, "--report", "report.html"]) == status
        page.goto((tmp_path / "report.html").as_uri())
        return page

    return run
