"""The picture of a plan, its details and its search."""

import onnx_ir as ir
import pytest
from playwright.sync_api import expect

from passwright.cli import execute
from passwright.testing import parse_model
from report.report_models import HOSTILE_NAMES, chain

THREE_PARTITIONS = chain("Relu", "Neg", "Relu", "Erf", "MatMul", "Sin", "Erf", "Neg")


@pytest.fixture
def small(report):
    return report("partition", THREE_PARTITIONS, "-b", "npu.toml")


def block(page, title):
    return page.get_by_role("option", name=title)


def box(page, title):
    return block(page, title).locator(".block").bounding_box()


def rows(page, section):
    cells = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    return page.locator(f"{section} tbody tr").evaluate_all(cells)


def test_each_backend_has_a_lane_and_blocks_run_left_to_right(report):
    page = report("partition", THREE_PARTITIONS, "-b", "npu.toml", "-b", "gpu.toml")
    expect(page.locator(".lane b")).to_have_text(["npu", "gpu", "fallback"])
    titles = ["Partition 0 on npu", "Gap after partition 0", "Partition 1 on npu", "Partition 2 on gpu"]
    first, gap, second, other = boxes = [box(page, title) for title in titles]
    assert first["y"] == second["y"] < other["y"] < gap["y"]
    assert [each["x"] for each in boxes] == sorted({each["x"] for each in boxes})

    block(page, "Partition 1").click()
    expect(page.locator(".why")).to_contain_text("can't join partition 3")
    expect(page.locator(".path li").nth(1)).to_contain_text("Sin partition 2 on gpu")
    block(page, "Partition 2 on").click()
    expect(page.locator(".why")).to_contain_text("the last partition on gpu")


def test_blocks_are_sized_by_work_or_by_nodes(small):
    assert box(small, "Partition 1 on")["width"] > 10 * box(small, "Partition 0 on")["width"]
    small.get_by_label("nodes", exact=True).check()
    assert box(small, "Partition 0 on")["width"] > 2 * box(small, "Partition 1 on")["width"]


def test_a_partition_shows_its_nodes_its_bytes_and_the_path_that_ends_it(small):
    block(small, "Partition 0 on").click()
    expect(small.locator("#details .heading")).to_contain_text("256 B in · 256 B out")
    assert rows(small, "#details") == [
        ["Relu", "/layer0/Relu", "layer0"],
        ["Neg", "/layer1/Neg", "layer1"],
        ["Relu", "/layer2/Relu", "layer2"],
    ]
    expect(small.locator(".path button")).to_have_text(["/layer2/Relu", "/layer3/Erf", "/layer4/MatMul"])
    expect(small.locator(".path li").nth(1)).to_contain_text("Erf is not listed")
    small.locator(".path").get_by_text("/layer3/Erf").click()
    expect(small.locator("h3")).to_have_text("Gap after partition 0")
    expect(small.get_by_role("listbox")).to_be_focused()


def test_a_gap_gives_the_reason_for_each_node(small):
    block(small, "Gap after partition 1").click()
    assert rows(small, "#details") == [
        ["Sin", "/layer5/Sin", "Sin is not listed"],
        ["Erf", "/layer6/Erf", "Erf is not listed"],
    ]


def test_a_long_path_keeps_both_its_ends(report):
    page = report("partition", chain("Relu", *["Erf"] * 20, "Neg"), "-b", "npu.toml")
    steps = page.locator(".path li")
    expect(steps).to_contain_text(["layer0/", "layer1/", "layer2/", "layer3/", "16 more nodes", "layer20/", "layer21/"])


def test_search_finds_nodes_by_name_op_and_module(report):
    model = chain("Relu", "Erf", "Neg", "Relu", names=["alpha", "beta", "gamma", "/deep/stack/delta"])
    page = report("partition", model, "-b", "npu.toml")
    for query, names in {
        "BET": ["beta"],
        "relu": ["alpha", "/deep/stack/delta"],
        "deep.stack": ["/deep/stack/delta"],
        "relu alp": ["alpha"],
        "op:rel": [],
        "op:erf": ["beta"],
    }.items():
        page.get_by_role("searchbox").fill(query)
        assert [row[1] for row in rows(page, "#results")] == names
    expect(page.get_by_role("status")).to_have_text("1 node in 1 gap")
    expect(page.locator(".column.faded")).to_have_count(2)
    page.locator("#results").get_by_text("beta").click()
    expect(page.locator("#details .marked")).to_contain_text("beta")


def test_the_ranking_leads_to_the_nodes_that_it_would_move(small):
    assert [row[:3] for row in rows(small, "#ranking")] == [["Erf", "2", "2"], ["Erf + Sin", "3", "1"]]
    assert rows(small, "#fallback") == [["Erf", "Erf is not listed", "2"], ["Sin", "Sin is not listed", "1"]]
    small.locator("#ranking").get_by_text("Erf").first.click()
    expect(small.get_by_role("status")).to_have_text("2 nodes in 2 gaps")
    expect(small.locator("h3")).to_have_text("Gap after partition 0")


def test_the_keyboard_reaches_everything(small):
    small.set_viewport_size({"width": 800, "height": 600})
    for _ in range(3):
        small.keyboard.press("Tab")
    expect(small.get_by_role("listbox")).to_be_focused()
    for key, title in [
        ("End", "Partition 2 on npu"),
        ("ArrowRight", "Partition 2 on npu"),
        ("ArrowLeft", "Gap after partition 1"),
        ("Home", "Partition 0 on npu"),
    ]:
        small.keyboard.press(key)
        expect(small.locator("h3")).to_have_text(title)
        expect(block(small, title)).to_have_attribute("aria-selected", "true")
    small.keyboard.type("/erf\n")
    expect(small.locator("#details .marked")).to_contain_text("/layer6/Erf")
    small.keyboard.press("Escape")
    expect(small.locator("#results")).to_be_hidden()
    expect(small.locator(".faded")).to_have_count(0)


def test_a_large_plan_builds_only_what_is_in_view(report):
    page = report("partition", chain(*["Relu", "Erf"] * 2000, *["Neg"] * 950), "-b", "npu.toml")
    page.get_by_role("searchbox").fill("layer")
    expect(page.get_by_role("status")).to_have_text("4,950 nodes in 2,001 partitions and 2,000 gaps")
    page.get_by_role("searchbox").fill("layer4720/")
    page.keyboard.press("Enter")
    expect(block(page, "Partition 2000 on")).to_be_in_viewport()
    expect(page.locator("#details .marked")).to_be_in_viewport()
    expect(page.locator("#details .pager")).to_contain_text("701 to 800 of 950")
    page.get_by_role("button", name="Later rows").click()
    assert rows(page, "#details")[0][1] == "/layer4800/Neg"
    page.locator("#map").click()
    expect(page.get_by_role("option", selected=True)).to_be_in_viewport()
    assert 1000 < int(page.get_by_role("option", selected=True).get_attribute("aria-posinset")) < 3000
    assert page.locator("*").count() < 3000


@pytest.mark.parametrize(
    ("ops", "title"), [(["Relu", "Neg"], "Partition 0 on npu"), (["Erf", "Sin"], "The fallback")], ids=["all", "none"]
)
def test_a_plan_of_one_block(report, ops, title):
    page = report("partition", chain(*ops), "-b", "npu.toml")
    expect(page.locator("h3")).to_have_text(title)
    assert [row[0] for row in rows(page, "#details")] == ops


def test_a_model_without_nodes(report):
    page = report("partition", chain(), "-b", "npu.toml")
    expect(page.locator(".figure")).to_have_text(["0", "0", "100%", "0 B"])


def test_a_pytorch_program_with_a_dynamic_batch(page, tmp_path):
    torch = pytest.importorskip("torch")
    module = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.Linear(8, 2))
    program = torch.export.export(module, (torch.ones(3, 8),), dynamic_shapes=({0: torch.export.Dim("batch")},))
    model, table, report = tmp_path / "model.pt2", tmp_path / "npu.toml", tmp_path / "report.html"
    torch.export.save(program, model)
    table.write_text('name = "npu"\nops = ["aten.linear"]')
    assert execute(["partition", str(model), "-b", str(table), "--report", str(report)]) == 0
    page.goto(report.as_uri())
    expect(page.locator(".path b")).to_have_text(["aten.linear.default", "aten.gelu.default", "aten.linear.default"])


def test_names_stay_text(report):
    names = [f"/{name}/x" for name in HOSTILE_NAMES]
    custom = '<i id="forged">:\u202e"<u>'
    model = chain("Relu", custom, "Neg", "Erf", "Neg", "Neg", names=names)
    page = report("partition", model, "-b", "npu.toml", file="<b id=forged>&.onnx")
    expect(page.locator("h1")).to_have_text("<b id=forged>&.onnx")
    page.get_by_role("searchbox").fill("/x")
    assert [row[1] for row in rows(page, "#results")] == [f"/{name}/x" for name in HOSTILE_NAMES.values()]
    page.locator("#fallback").get_by_role("button", name='<i id="forged">:\\u202e"<u>').click()
    expect(page.get_by_role("status")).to_have_text("1 node in 1 gap")
    for option in page.get_by_role("option").all():
        option.click()
        expect(page.locator("#forged, img, u")).to_have_count(0)
        assert not {"\u202e", "\x1b", "\u2028"} & set(page.content())
    assert page.evaluate("window.ran") is None


def test_the_policy_refuses_any_script_but_the_pages_own(small, complaints):
    with small.expect_console_message():
        small.evaluate("document.body.appendChild(document.createElement('script')).append('window.ran = 1')")
    assert small.evaluate("window.ran") is None
    assert "Content Security Policy" in complaints.pop()


def test_the_page_fits_a_phone_and_follows_the_colour_scheme(report):
    page = report("partition", chain("Relu", "Erf", "Neg", names=["a" * 300, "b" * 300, "c"]), "-b", "npu.toml")
    page.set_viewport_size({"width": 360, "height": 700})
    page.get_by_role("searchbox").fill("a")
    expect(block(page, "Partition 1 on")).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).not_to_have_css("background-color", light)


def test_the_op_to_support_next_is_on_the_first_screen(report):
    page = report("partition", chain(*["Relu", "Erf"] * 30, "Relu"), "-b", "npu.toml")
    page.set_viewport_size({"width": 800, "height": 600})
    expect(page.locator("#next")).to_be_in_viewport(ratio=1)
    expect(page.locator("#next")).to_have_text("support Erf and 31 partitions become 1")
    assert page.evaluate("document.documentElement.scrollWidth") <= 800


def test_on_two_backends_each_block_says_why_it_ends_and_the_ranking_is_true(report):
    page = report("partition", chain("Relu", "Sin", "Neg", "Sin"), "-b", "npu.toml", "-b", "gpu.toml")
    assert [row[:3] for row in rows(page, "#ranking")] == [["Sin", "2", "1"]]
    for title, reason in [
        ("Partition 0 on", "npu: Sin is not listed"),
        ("Partition 1 on", "runs on npu, which takes it and comes first"),
        ("Partition 2 on", "npu: Sin is not listed"),
    ]:
        block(page, title).click()
        expect(page.locator(".why")).to_contain_text(reason)


def test_a_node_that_is_searched_for_lights_up_its_own_block(report):
    page = report("partition", chain("Relu", "Erf", "Neg", names=["n_10", "n_11", "n_1"]), "-b", "npu.toml")
    page.get_by_role("searchbox").fill("n_1")
    expect(page.locator(".column:not(.faded)")).to_have_count(1)
    expect(block(page, "Partition 1 on")).to_have_attribute("aria-selected", "true")


def test_every_partition_shows_its_number_and_can_be_found_by_it(report):
    page = report("partition", chain(*["Relu", "Erf"] * 150), "-b", "npu.toml")
    for number in (7, 123):
        page.get_by_role("searchbox").fill(f"Partition {number}")
        label = page.get_by_role("option", selected=True).locator("b")
        expect(label).to_have_text(str(number))
        assert label.evaluate("b => b.scrollWidth <= b.clientWidth")


def test_the_bytes_at_a_boundary_are_labelled(small):
    block(small, "Partition 1 on").click()
    expect(block(small, "Partition 1 on").locator(".bytes")).to_have_text(["256 B in", "256 B out"])
    expect(small.locator(".why")).to_contain_text("In one run, 256 B of tensors enter it and 256 B leave it")


def test_a_search_that_ends_or_finds_nothing_gives_the_selection_back(report):
    page = report("partition", chain(*["Relu", "Erf"] * 12), "-b", "npu.toml")
    block(page, "Partition 3 on").click()
    page.get_by_role("searchbox").press_sequentially("partition 9")
    expect(page.locator("h3")).to_have_text("Partition 9 on npu")
    page.keyboard.type("99")
    expect(page.locator("h3")).to_have_text("Partition 3 on npu")
    page.get_by_role("searchbox").fill("layer20")
    page.get_by_role("searchbox").fill("")
    expect(page.locator("h3")).to_have_text("Partition 3 on npu")
    expect(page.locator(".faded, #details .marked")).to_have_count(0)


@pytest.mark.parametrize(("width", "height"), [(800, 800), (1366, 650)])
def test_the_answer_comes_into_view(report, width, height):
    page = report("partition", chain(*["Relu", "Erf"] * 30), "-b", "npu.toml")
    page.set_viewport_size({"width": width, "height": height})
    block(page, "Partition 3 on").click()
    expect(page.locator(".why")).to_be_in_viewport(ratio=0.99)
    page.evaluate("scrollTo(0, 0)")
    page.keyboard.type("/erf")
    for part in ("#search", "#results .marked", ".why h4"):
        expect(page.locator(part)).to_be_in_viewport(ratio=0.9)


def test_a_row_of_refusals_leads_to_just_its_nodes(report):
    page = report("partition", chain(*["Relu"] * 4), "-b", "npu.toml", "--exclude", "/layer2/*")
    page.locator("#fallback").get_by_role("button", name="Relu").click()
    assert [row[1] for row in rows(page, "#results")] == ["/layer2/Relu"]
    expect(page.locator("h3")).to_have_text("Gap after partition 0")


def test_a_partition_says_why_a_gap_follows_though_its_path_goes_elsewhere(report):
    text = "(float[2] x) => (y, z) { a = Relu(x) e = Erf(a) s = Sin(a) n = Neg(s) y = Relu(n) z = Sin(e) }"
    page = report("partition", ir.to_proto(parse_model(text)), "-b", "npu.toml", "-b", "gpu.toml")
    block(page, "Gap after").click()
    page.keyboard.press("ArrowLeft")
    expect(page.locator(".why")).to_contain_text("Erf is not listed")


def test_the_nodes_of_an_op_come_first_and_can_be_had_alone(report):
    page = report("partition", chain("Erf", "Relu", "Erf", names=["relu_in", "act", "relu_out"]), "-b", "npu.toml")
    page.get_by_role("searchbox").fill("Relu")
    assert [row[1] for row in rows(page, "#results")] == ["act", "relu_in", "relu_out"]
    page.get_by_role("button", name="op:Relu finds only the 1").click()
    assert [row[1] for row in rows(page, "#results")] == ["act"]


def test_keys_work_at_once_and_the_reason_is_a_few_tabs_away(report):
    page = report("partition", chain(*["Relu", "Erf"] * 70), "-b", "npu.toml")
    page.keyboard.press("ArrowRight")
    expect(page.locator("h3")).to_have_text("Gap after partition 0")
    page.keyboard.type("/erf")
    for key, node in ("Enter", 3), ("Shift+Enter", 1), ("Shift+Enter", 139), ("Enter", 1):
        page.keyboard.press(key)
        expect(page.locator("#results .marked")).to_contain_text(f"/layer{node}/Erf")
    for _ in range(3):
        page.keyboard.press("Tab")
    expect(page.locator(".why")).to_be_focused()
    page.keyboard.press("Escape")
    expect(page.get_by_role("searchbox")).to_have_value("")


def test_a_partition_is_ended_by_what_reads_it_and_not_by_what_runs_next(report):
    text = "(float[2] x) => (y, z) { a = Relu(x) s = Sin(x) y = Sin(s) e = Erf(a) z = Add(e, y) }"
    page = report("partition", ir.to_proto(parse_model(text)), "-b", "npu.toml", "-b", "gpu.toml")
    page.get_by_role("option", name="on npu").click()
    expect(page.locator(".why")).to_contain_text("Erf is not listed")
    expect(page.locator(".why")).not_to_contain_text("Sin")


def test_the_first_screen_has_the_shares_of_work_the_largest_transfer_and_the_next_step(report):
    page = report("partition", THREE_PARTITIONS, "-b", "npu.toml", "-b", "gpu.toml")
    page.set_viewport_size({"width": 800, "height": 600})
    for said in ("% on npu", "the largest is 256 B", "--minimize partitions would give"):
        expect(page.locator("#verdict dd", has_text=said)).to_be_in_viewport(ratio=1)


def test_enter_shows_the_reason_goes_on_from_a_click_and_clearing_scrolls_back(report):
    page = report("partition", chain(*["Relu", "Erf"] * 30), "-b", "npu.toml")
    page.set_viewport_size({"width": 800, "height": 600})
    page.keyboard.type("/partition 7\n")
    expect(page.locator(".why")).to_be_in_viewport(ratio=0.99)
    page.get_by_role("searchbox").fill("op:Erf layer1")
    expect(page.get_by_role("status")).to_contain_text("6 nodes")
    page.locator("#results").get_by_text("/layer13/Erf").click()
    page.keyboard.press("Enter")
    expect(page.locator("#results .marked")).to_contain_text("/layer15/Erf")
    page.keyboard.press("Escape")
    assert page.evaluate("scrollY") == 0
