"""The page in a real browser, at the widths of a laptop and of a phone."""

import functools
import shutil

import pytest
import torch
import zoo
from playwright.sync_api import sync_playwright

import tpcompile

LAPTOP, TABLET, PHONE = 1280, 800, 390
JOBS = {
    "recomputed": (lambda: zoo.build("llama-tied", layers=12), {"dp": 2, "recompute": "full"}),
    "stages": (lambda: zoo.build("llama-tied", layers=4), {"pp": 2, "micro_batches": 4, "recompute": "full"}),
    "lora": (lambda: zoo.adapted("llama"), {"dp": 2, "sequence_parallel": True, "memory_budget": 1}),
    "experts": (lambda: zoo.build("mixtral"), {"dp": 2, "cp": 2, "expert_parallel": True, "recompute": "full"}),
}


@functools.cache
def _report(job):
    build, options = JOBS[job]
    with torch.device("meta"):
        model = build()
    return tpcompile.explain(model, 2, example_inputs=zoo.batch(padded=False) | {"use_cache": False}, **options)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def opened(browser, tmp_path):
    page, errors = browser.new_page(), []
    page.on("pageerror", errors.append)

    def open_page(job="recomputed", width=LAPTOP):
        (tmp_path / "page.html").write_text(_report(job).html(), encoding="utf-8")
        page.set_viewport_size({"width": width, "height": 844})
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield open_page
    page.close()
    assert errors == []


def _hits(page, query):
    page.fill("#search", query)
    return page.locator(".hit")


def _rows(page, table):
    return [row.split("\t") for row in page.locator(f"{table} tr:has(td)").all_inner_texts()]


def _is_uncovered(locator):
    """Whether all of it is in the window, and under neither the search nor the details."""
    return locator.evaluate(
        """element => {
            const { left, right, top, bottom } = element.getBoundingClientRect(), middle = (left + right) / 2;
            const seen = [top + 4, bottom - 4].map(y => document.elementFromPoint(middle, y));
            return left >= 0 && right <= innerWidth && seen.every(other => element.contains(other));
        }"""
    )


def test_what_runs_again_is_marked(opened):
    page = opened()
    marked = page.locator(".block[open] .node.again")
    assert marked.filter(has_text="linear · o_proj").count() == 1 and marked.filter(has_text="down_proj").count() == 0
    assert "again: all-reduce tp" in marked.filter(has_text="reduce (g)").text_content()
    assert f"↻ {marked.count()} run again" in page.inner_text(".block[open] summary")
    assert marked.first.locator("rect").evaluate("rect => getComputedStyle(rect).strokeDasharray") != "none"
    assert ["again", "tp", "all-reduce", "12"] in [row[:4] for row in _rows(page, "#collectives")]


def test_search_finds_only_what_is_there(opened):
    page = opened()
    for query in "layers.37", "layer 12", "layers.12.mlp", "777", "(x", "\\":
        assert _hits(page, query).count() == 0, query
    for query in "layers.11.mlp.up_proj", "layer 1 mlp up_proj":
        assert _hits(page, query).count() == 4, query  # its row, its gather, and its product on both sides
    assert _hits(page, "7").and_(page.locator("#parameters tr")).count() == 0
    assert _hits(page, "lm_head.weight").and_(page.locator("#parameters tr", has_text="embed_tokens")).count() == 1
    assert page.locator(".node.hit", has_text="embedding").count() == 2
    assert _hits(page, "all reduce").count() == _hits(page, "all-reduce").count() > 0


def test_search_finds_every_line_that_the_page_shows(opened):
    page = opened("stages")
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    missed = page.evaluate(
        """() => {
            const field = document.getElementById("search"), lines = new Set();
            const walker = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
            while (walker.nextNode()) {
                const node = walker.currentNode;
                if (!node.parentElement.closest("title, button, i")) lines.add(node.data.trim().split("\\n")[0]);
            }
            Element.prototype.scrollIntoView = () => {};
            return [lines.size, [...lines].filter(line => {
                field.value = line;
                field.dispatchEvent(new Event("input"));
                return line && !document.querySelector(".hit");
            })];
        }"""
    )
    assert missed[0] > 200 and missed[1] == []


@pytest.mark.parametrize("width", [LAPTOP, PHONE])
def test_enter_steps_through_the_hits(opened, width):
    page = opened(width=width)
    page.keyboard.press("Tab")
    page.keyboard.type("layers.7.self_attn.k_proj")
    assert page.inner_text("#found") == "4 found"
    for number in 1, 2, 3, 4, 1:
        page.keyboard.press("Enter")
        assert page.inner_text("#found") == f"{number} of 4" and _is_uncovered(page.locator(".current"))
    page.keyboard.press("Shift+Enter")
    assert "layers.7.self_attn.k_proj.weight [12, 48]: column, 2 KV heads" in page.inner_text("#details")
    page.click("#previous")
    assert page.inner_text("#found") == "3 of 4"


def test_a_graph_is_one_stop_of_tab(opened):
    page = opened()
    page.locator(".block[open] summary").focus()
    for key in "Tab", "Tab", "ArrowDown", "Enter":
        page.keyboard.press(key)
    second = page.locator('.block[open] [data-side="1"] .node').nth(1)
    assert "lit" in second.get_attribute("class") and second.locator("title").text_content() in page.inner_text("aside")
    page.keyboard.press("Escape")
    assert page.locator("aside").is_hidden()


def test_memory_adds_up_and_its_chart_has_a_scale(opened):
    page, peak = opened(), _report("recomputed").peak_bytes / 2**20
    *parts, total = (float(size.removesuffix(" MiB")) for _, size in _rows(page, "#peak"))
    assert sum(parts) == pytest.approx(total) and total == pytest.approx(peak, abs=0.01)

    def middle(locator):
        return (box := locator.bounding_box())["y"] + box["height"] / 2

    zero, last = page.locator(".tick").first, page.locator(".tick").last
    top = page.locator("#memory polygon").last.evaluate("area => area.getBoundingClientRect().top")
    read = (middle(zero) - top) / (middle(zero) - middle(last)) * float(last.inner_text().removesuffix(" MiB"))
    assert read == pytest.approx(peak, rel=0.02) and "this rank is the fullest" in page.inner_text("#assumptions")


@pytest.mark.parametrize(
    "job", ["recomputed", "stages", *(pytest.param(job, marks=pytest.mark.wide) for job in ("lora", "experts"))]
)
def test_nothing_is_clipped_at_any_width(opened, job):
    for width in PHONE, TABLET, LAPTOP:
        page = opened(job, width)
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        clipped = page.evaluate(
            """() => [...document.querySelectorAll("td, p, .node, .node text, .tick")].filter(element => {
                const own = element.getBoundingClientRect();
                const around = (element.matches("text") ? element.parentNode.querySelector("rect")
                    : element.closest(".sides > div, body")).getBoundingClientRect();
                return own.width && (own.left < around.left - 1 || own.right > Math.min(around.right + 1, innerWidth));
            }).map(element => element.textContent)"""
        )
        assert clipped == [] and page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_phone_shows_a_graph_its_details_and_a_reason_whole(opened):
    page = opened(width=PHONE)
    box = page.locator(".node:visible", has_text="linear · k_proj")
    box.click()
    assert _is_uncovered(box) and "split tp" in box.text_content()
    assert len(page.inner_text("#details").splitlines()) > 5 and _is_uncovered(page.locator("#details"))
    assert page.inner_text("#details").endswith("dense: linear · f32[4,11,24]")
    page.click("#sides button >> text=dense")
    assert _is_uncovered(box) and "split tp" not in box.text_content()
    row = _hits(page, "KV heads").first
    assert "k_proj" in row.inner_text() and "2 KV heads for 4 heads" in row.inner_text() and _is_uncovered(row)


def test_a_pipeline_has_its_stages_its_timetable_and_one_block_for_all(opened):
    page, pipeline = opened("stages"), _report("stages").pipeline
    assert "reads model.embed_tokens.weight" in _rows(page, "#stages")[1][1]
    for stage, row in enumerate(page.locator(".stage").all()):
        tasks = [task for task in pipeline.tasks if task.stage == stage]
        assert row.locator("i").all_inner_texts() == [str(task.batch) for task in tasks]
    assert "× 4" in page.inner_text(".block[open] summary") and "In one micro-batch" in page.inner_text("#about")
    page.locator(".block[open] .node", has_text="linear · up_proj").first.click()
    assert [each.partition("\n")[0] for each in page.locator(".lit title").all_text_contents()] == [
        "linear · up_proj"
    ] * 2
