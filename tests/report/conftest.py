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


@pytest.fixture(scope="module")
def tab(browser):
    """A new one for each test would start a process. Each test loads a new document into it."""
    return browser.new_page(offline=True)


@pytest.fixture
def page(tab, complaints):
    listeners = {
        "pageerror": lambda error: complaints.append(str(error)),
        "console": lambda message: complaints.append(message.text),
        "request": lambda request: request.is_navigation_request() or complaints.append(request.url),
    }
    tab.set_viewport_size({"width": 1200, "height": 900})
    tab.emulate_media(color_scheme="light")
    tab.mouse.move(0, 0)
    for event, listener in listeners.items():
        tab.on(event, listener)
    yield tab
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)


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
