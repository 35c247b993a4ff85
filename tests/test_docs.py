"""Every snippet in the README and docs/ runs. Names that a page takes for granted are given here, at a tiny size."""

import contextlib
import re
import shlex
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
import zoo
from click.testing import CliRunner
from parity import BOTH
from test_trainer import _as_under_torchrun

import tpcompile
from tpcompile import api, backend, cli

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PUBLISHED = "HuggingFaceTB/SmolLM2-135M"


def _snippets(page, language):
    return re.findall(f"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


def _llama():
    return zoo.build("llama", layers=1)


def _run_python(mesh, snippets, folder):
    batch, uncompiled = zoo.batch(padded=False), lambda *options: None
    given = {"torch": torch, "transformers": transformers, "tpcompile": tpcompile, "mesh": mesh}
    given |= {"batch": batch, "batches": [batch] * 2, "ids": batch["input_ids"]}
    given["dataset"] = [{"input_ids": row, "labels": row} for row in batch["input_ids"]]
    eager = [mock.patch.object(module, "region_compiler", uncompiled) for module in (api, backend)]
    with contextlib.chdir(folder), _as_under_torchrun(), eager[0], eager[1]:
        for snippet in snippets:
            exec(snippet.replace(PUBLISHED, "tiny"), given | {"model": _llama(), "dense": _llama()})
    return len(snippets)


@pytest.mark.parametrize("page", [page for page in PAGES if _snippets(page, "python")], ids=lambda page: page.name)
def test_python_snippets_run(ranks, page, tmp_path):
    _llama().save_pretrained(tmp_path / "tiny")
    assert all(ranks.run(_run_python, BOTH, _snippets(page, "python"), tmp_path))


def _commands():
    lines = [line for page in PAGES for text in _snippets(page, "sh") for line in text.replace("\\\n", "").splitlines()]
    return [shlex.split(line, comments=True) for line in lines if line]


@pytest.mark.parametrize("command", [each for each in _commands() if each[:2] == ["tpcompile", "diff"]], ids=" ".join)
def test_diff_commands_run(command, tmp_path):
    zoo.build("llama", layers=1, num_attention_heads=8).config.save_pretrained(tmp_path)
    with contextlib.chdir(tmp_path):
        result = CliRunner().invoke(cli.main, ["diff", ".", *command[3:]])
    assert result.exit_code == 0 and "all-" in result.output, result.output


def test_other_commands_name_targets_scripts_and_flags_that_exist():
    """They take minutes or many devices. test_examples.py and test_cli.py run the same programs at a tiny size."""
    stock = {f"--{name}" for name in transformers.TrainingArguments.__dataclass_fields__}
    for command in _commands():
        script = next((word for word in command if re.fullmatch(r"(examples|benchmarks)/\w+\.py", word)), None)
        if command[0] == "make":
            assert subprocess.run(["make", "--dry-run", *command[1:]], cwd=ROOT, capture_output=True).returncode == 0
        elif command[0] == "tpcompile":
            cli.main.commands[command[1]].make_context(command[1], command[2:])
        elif script:
            source = (ROOT / script).read_text(encoding="utf-8")
            flags = {word for word in command[command.index(script) :] if word.startswith("--")} - stock
            assert all(re.search(rf"\b{flag[2:]}\b", source) for flag in flags), command
        else:
            assert command[0] == "torchrun" and command[-1] == "train.py", command


def test_links_lead_somewhere():
    for page in PAGES:
        for target, _, anchor in re.findall(r"\]\(([^)#]*)(#([^)]+))?\)", page.read_text(encoding="utf-8")):
            file = page.parent / target if target else page
            assert file.exists(), (page.name, target)
            if anchor:
                titles = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.M)
                assert anchor in {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}, anchor
