"""The `tpcompile` command, and its page in a real browser."""

import json
import shutil
import subprocess
import sys
from collections import Counter

import pytest
import zoo
from click.testing import CliRunner
from playwright.sync_api import sync_playwright

from tpcompile.cli import main

FACTORIES = """
from collections import OrderedDict
import torch, tpcompile
from torch import nn

def hostile():
    name = "<img src=x onerror=alert(1)>[bold]"
    layers = OrderedDict({name: nn.Linear(8, 32), "act": nn.ReLU(), "b": nn.Linear(32, 8)})
    return nn.Sequential(layers), (torch.ones(2, 8),)

def wrong_rule():
    tpcompile.register_rule(torch.ops.aten.softmax, "...->...")
    return nn.Sequential(nn.Linear(8, 32), nn.Softmax(-1), nn.Linear(32, 8)), (torch.randn(2, 8),)

def no_inputs():
    return nn.Linear(2, 2)

def no_model():
    return 3
"""


@pytest.fixture
def folder(tmp_path):
    zoo.config_of("llama", num_hidden_layers=3).save_pretrained(tmp_path / "llama")
    (tmp_path / "models.py").write_text(FACTORIES)
    return tmp_path


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def test_diff_as_text_and_json(folder):
    text = run("diff", folder / "llama", "--tp", 2, "--dp", 4).output
    assert "\x1b" not in text and max(map(len, text.splitlines())) <= 100 and len(text.splitlines()) < 100
    assert "× 3" in text and "backward all-reduce" not in text
    assert "backward all-reduce" in run("diff", folder / "llama", "--backward").output
    report = json.loads(
        run("diff", folder / "llama", "--json", "--lora", 2, "--batch", 3, "--seq", 5, "--layers", 1).output
    )
    assert [c["bytes"] for c in report["collectives"] if c["phase"] == "forward"][:3] == [3 * 5 * zoo.WIDTH * 4] * 3
    assert sum(row["pattern"] == "LoRA" for row in report["parameters"]) == 14
    assert "[bold]" in run("diff", f"{folder}/models.py:hostile").output


def test_diff_is_coloured_in_a_terminal(folder, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "\x1b[1m" in CliRunner().invoke(main, ["diff", str(folder / "llama")], color=True).output


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["diff", "{}/missing"], "No model config can be read from"),
        (["diff", "{}/broken"], "No model config can be read from"),
        (["diff", "{}/nothing.py:build"], "There is no file"),
        (["diff", "{}/models.py"], "Name the function"),
        (["diff", "{}/models.py:absent"], "has no function 'absent'"),
        (["diff", "{}/models.py:no_model"], "returned int"),
        (["verify", "{}/models.py:no_inputs"], "returns (model, inputs)"),
        (["diff", "{}/llama", "--tp", "0"], "--tp must be a positive integer"),
        (["verify", "{}/llama", "--dp", "two"], "--dp must be a positive integer"),
        (["diff", "{}/llama", "--seq", "1000000000"], "--seq must be a positive integer, up to 67,108,864"),
        (["diff", "{}/llama", "--seq", "10000", "--batch", "10000"], "--batch × --seq may be up to"),
        (["diff", "{}/llama", "--lora", "1000000000"], "--lora must be a positive integer, up to"),
        (["diff", "{}/llama", "--layers", "100000"], "--layers must be a positive integer, up to 1,024"),
        (["diff", "{}/deep"], "num_hidden_layers may be up to 1,024"),
        (["verify", "{}/llama", "--tp", "16", "--dp", "16"], "a process for each rank, up to 64"),
        (["suggest", "{}/missing", "--gpus", "2", "--tflops", "nan"], "--tflops must be a positive number"),
        (["suggest", "{}/missing", "--gpus", "2", "--memory-gib", "inf"], "--memory-gib must be a positive number"),
        (["suggest", "{}/missing", "--gpus", "2", "--host-gib", "1e308"], "--host-gib must be a positive number"),
        (["suggest", "{}/missing", "--gpus", "2", "--link-bandwidth", "0"], "--link-bandwidth must be a positive"),
        (["suggest", "{}/missing", "--gpus", "2", "--latency", "-1"], "--latency must be a positive number"),
        (["suggest", "{}/missing", "--gpus", "2", "--tflops", "True"], "--tflops must be a positive number"),
        (["diff", "{}/missing", "--padding", "nan"], "--padding must be a share"),
        (["verify", "{}/missing", "--padding", "1"], "--padding must be a share"),
        (["diff", "{}/missing", "--padding", "half"], "--padding must be a share"),
        (["diff", "{}/missing", "--prefix", "-1"], "--prefix must be 0 or a positive integer"),
        (["diff", "{}/missing", "--memory-budget", "1e308"], "--memory-budget, unless it is auto or none, must be"),
        (["run", "--memory-budget", "nan", "{}/models.py"], "--memory-budget, unless it is auto or none, must be"),
        (["diff", "{}/llama", "--after", "nothing"], "There is no pass"),
        (["diff", "{}/llama", "--html", "{}/no/such/page.html"], "No such file"),
    ],
)
def test_mistakes_get_one_line(folder, arguments, cause):
    (folder / "broken").mkdir()
    (folder / "broken" / "config.json").write_text("{")
    zoo.config_of("llama", num_hidden_layers=2000).save_pretrained(folder / "deep")
    result = run(*(argument.format(folder) for argument in arguments))
    assert result.exit_code == 1 and cause in result.output and len(result.output.splitlines()) == 1


@pytest.mark.wide
def test_verify_starts_ranks_and_fails_on_a_planted_rule(folder):
    passed = run("verify", folder / "llama", "--tp", 2, "--dp", 1, "--layers", 1)
    assert passed.exit_code == 0 and "12 gradients equal the dense ones" in passed.output
    command = [sys.executable, "-m", "tpcompile", "verify", f"{folder}/models.py:wrong_rule"]
    failed = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert failed.returncode == 1 and "Error: 1 is the first module that differs" in failed.stderr
    assert "Traceback" not in failed.stderr


@pytest.mark.wide
def test_verify_takes_stages(folder):
    passed = run("verify", folder / "llama", "--tp", 1, "--pp", 2, "--micro-batches", 2, "--layers", 2)
    assert passed.exit_code == 0 and "On pp=2" in passed.output and "21 gradients equal" in passed.output


def test_suggest_ranks_what_fits_or_says_what_would_help(folder):
    command = "suggest", folder / "llama", "--gpus", 2, "--seq", 64
    found = json.loads(run(*command, "--json").output)
    assert sorted((each["mesh"]["tp"], each["mesh"].get("pp", 1)) for each in found) == [(1, 1), (1, 2), (2, 1)]
    assert "memory_budget" not in found[0]["options"]
    assert 0 < found[0]["step_seconds"] <= found[1]["step_seconds"]
    least = min(each["peak_bytes"] for each in found) / 2**30
    text = run(*command, "--memory-gib", least / 0.9 * 0.97).output
    assert "estimates" in text and "tpcompile.init_mesh(dp=" in text and "memory_budget='auto'" in text
    assert "--memory-budget auto" in text
    refused = run(*command, "--memory-gib", least / 10)
    assert refused.exit_code == 1 and "Nothing fits" in refused.output and "--lora" in refused.output


def test_diff_counts_the_bytes_of_a_4_bit_base(folder):
    zoo.config_of("llama", hidden_size=128, intermediate_size=256).save_pretrained(folder)
    reports = (run("diff", folder, "--json", "--tp", 1, *flags).output for flags in ([], ["--quantize", "nf4"]))
    plain, coded = (json.loads(report)["memory"]["parameters"]["rank"] for report in reports)
    assert plain - coded == zoo.LAYERS * 128 * (2 * 128 + 2 * 64 + 3 * 256) * (4 - 36 / 64)


def test_diff_and_suggest_count_small_scales_and_4_bit_experts(folder):
    zoo.config_of("mixtral", hidden_size=512, intermediate_size=1024, head_dim=128).save_pretrained(folder)
    kinds = [], ["--quantize", "nf4"], ["--quantize", "nf4-double"]
    reports = (run("diff", folder, "--json", "--tp", 1, *flags).output for flags in kinds)
    plain, wide, small = (json.loads(report)["memory"]["parameters"]["rank"] for report in reports)
    blocks = zoo.LAYERS * 512 * (2 * 512 + 2 * 256 + 4 * 3 * 1024) // 64
    assert plain - wide == blocks * (4 * 64 - 36) and 1.5 * blocks <= wide - small < 3 * blocks
    found = (
        run("suggest", folder, "--gpus", 1, "--seq", 64, "--lora", 1, "--json", *flags).output for flags in kinds[1:]
    )
    peaks = [json.loads(each)[0]["peak_bytes"] for each in found]
    assert peaks[0] - peaks[1] == wide - small


def test_page_in_a_browser(folder):
    run("diff", folder / "llama", "--dp", 2, "--html", folder / "llama.html")
    run("diff", f"{folder}/models.py:hostile", "--html", folder / "hostile.html")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, events = browser.new_page(), []
        page.on("request", lambda request: events.append(request.url))
        page.on("pageerror", events.append)
        page.goto((folder / "llama.html").as_uri())
        block = page.locator(".block", has_text="× 3")
        assert block.locator(".node.forward:visible").count() == 3  # two all-reduces and the gather
        assert page.locator(".block[open]").count() == 1

        block.locator("svg").first.locator(".node", has_text="linear · up_proj").click()
        lit = page.locator(".node.lit title").all_text_contents()
        assert len(lit) == 2 and "512,100]" in lit[0] and "512,50] · split" in lit[1]
        assert "modeling_llama.py:" in page.inner_text("#details")

        block.locator(".node").first.focus()
        page.keyboard.press("Enter")
        assert "input_layernorm" in page.inner_text("#details") and "1 × 512" in page.inner_text("#about")
        assert "reduce-scatter dp" in block.locator(".node", has_text="gather weights").text_content()

        def counts(table, column):
            rows = [row.split("\t") for row in page.locator(f"{table} tr:has(td)").all_inner_texts()]
            return sum((Counter({tuple(row[:3]): int(row[column])}) for row in rows), Counter())

        page.fill("#search", "·")  # which opens every block
        assert counts(".totals", 5) == counts("#collectives", 3)
        page.locator(".node.fused", has_text="lm_head").dispatch_event("click")
        assert "head and loss" in page.locator(".node.lit").last.text_content()
        assert page.locator(".node.changed", has_text="embedding").count() == 2
        for query, count in ("layers.2.mlp.up_proj.weight", 4), ("all-reduce tp", 6), ("nothing of the kind", 0):
            page.fill("#search", query)
            assert page.inner_text("#found") == f"{count} found"

        for width, height in (1280, 720), (390, 844):
            page.set_viewport_size({"width": width, "height": height})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert block.locator(".node:visible text").first.bounding_box()["height"] >= 12
        paper = "getComputedStyle(document.body).backgroundColor"
        light = page.evaluate(paper)
        page.emulate_media(color_scheme="dark")
        assert page.evaluate(paper) != light

        page.set_viewport_size({"width": 1280, "height": 720})
        page.reload()
        block.locator("summary").click()
        assert block.locator(".node:visible").count() == 0
        page.fill("#search", "embedding ·")
        assert page.inner_text("#found") == "2 found" and page.locator(".node:not(.faded):visible").count() == 2

        page.goto((folder / "hostile.html").as_uri())
        assert page.locator("img").count() == 0 and "<img src=x" in page.text_content("body")
        assert events == [(folder / name).as_uri() for name in ("llama.html", "llama.html", "hostile.html")]
