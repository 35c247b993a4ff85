"""The snippets in the README and docs/ run, at a tiny size. Names that a page takes for granted are given here."""

import contextlib
import inspect
import operator
import re
import shlex
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import click
import pytest
import torch
import transformers
import zoo
from click.testing import CliRunner
from commands import ROOT, TORCHRUN, as_under_torchrun, run
from parity import BOTH

import tpcompile
from tpcompile import api, backend, cli
from tpcompile.distributed import collectives

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PUBLISHED = "HuggingFaceTB/SmolLM2-135M"


def _snippets(page, language):
    return re.findall(f"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


def _llama():
    return zoo.build("llama", layers=1)


def _run_python(mesh, snippets, folder, complete):
    batch, uncompiled = zoo.batch(padded=False), lambda *options: None
    given = {"torch": torch, "transformers": transformers, "tpcompile": tpcompile, "mesh": mesh}
    given |= {"batch": batch, "batches": [batch] * 2, "ids": batch["input_ids"]}
    given["dataset"] = [{"input_ids": row, "labels": row} for row in batch["input_ids"]]
    eager = [mock.patch.object(module, "region_compiler", uncompiled) for module in (api, backend)]
    silent = []
    with contextlib.chdir(folder), as_under_torchrun(), eager[0], eager[1]:
        for snippet in snippets:
            names = {} if complete else given | {"model": _llama(), "dense": _llama()}
            with mock.patch.object(collectives, "on_axis", wraps=collectives.on_axis) as collective:
                exec(snippet.replace(PUBLISHED, "tiny"), names)
            silent += [snippet] * (not collective.called)
    return silent


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text("utf-8")], ids=lambda page: page.name
)
def test_python_snippets_run_and_use_the_mesh(ranks, page, tmp_path):
    _llama().save_pretrained(tmp_path / "tiny")
    snippets = _snippets(page, "python")
    assert len(snippets) == page.read_text("utf-8").count("```python")
    assert ranks.run(_run_python, BOTH, snippets, tmp_path, page.parent == ROOT) == [[]] * 4


def _commands():
    lines = [line for page in PAGES for text in _snippets(page, "sh") for line in text.replace("\\\n", "").splitlines()]
    return [shlex.split(line, comments=True) for line in lines if line]


def _starting(*words):
    commands = [command for command in _commands() if command[: len(words)] == list(words)]
    assert commands, f"no page has a command that starts with {words}"
    return pytest.mark.parametrize("command", commands, ids=" ".join)


def _with(command, values):
    return [values.get(before, word) for before, word in zip(["", *command], command, strict=False)]


def _invoke(command, folder):
    zoo.build("llama", layers=1, num_attention_heads=8).config.save_pretrained(folder)
    with contextlib.chdir(folder):
        result = CliRunner().invoke(cli.main, [command[1], ".", *command[3:]])
    assert result.exit_code == 0, result.output
    return result.output


@_starting("tpcompile", "diff")
def test_diff_commands(command, tmp_path):
    assert "all-" in _invoke(command, tmp_path)


@pytest.mark.wide
@_starting("tpcompile", "suggest")
def test_suggest_commands(command, tmp_path):
    assert "tpcompile.init_mesh(" in _invoke(command, tmp_path)


@pytest.mark.wide
@_starting("tpcompile", "verify")
def test_verify_commands(command, tmp_path):
    assert "equal the dense ones" in _invoke(command, tmp_path)


@pytest.mark.wide
@_starting("torchrun", "--nproc-per-node", "8", "examples/recipe.py")
def test_recipe_commands(command, tmp_path):
    zoo.save_tiny_pretrained(tmp_path / "base")
    (tmp_path / "text").write_text("3 4 5 6 7 " * 100)
    files = {"--model": tmp_path / "base", "--text": tmp_path / "text", "--output_dir": tmp_path / "out"}
    result = run(*TORCHRUN, *_with(command, files)[3:], "--tokens", 16, "--max_steps", 2, "--backend", "eager")
    assert result.returncode == 0 and list((tmp_path / "out").glob("*.safetensors")), result.stderr


TWO_NODES = """
import torch, tpcompile
mesh = tpcompile.init_mesh(dp_replicate=2, tp=1)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 4))
print(f"replica {mesh['dp_replicate'].get_local_rank()}: {tpcompile.verify(model, mesh, (torch.randn(3, 4),))}")
"""


@_starting("torchrun", "--nnodes")
@pytest.mark.wide
def test_launch_on_several_nodes_as_two_agents_on_loopback(command, tmp_path):
    (script := tmp_path / "train.py").write_text(TWO_NODES)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    values = {"--nnodes": 2, "--nproc-per-node": 2, "--master-addr": "127.0.0.1", "--master-port": port}
    values |= {"--dp-replicate": 2, "--dp": 2}

    def launch(node):
        return run(*TORCHRUN[:2], *_with(command, values | {"--node-rank": node})[1:-1], script)

    with ThreadPoolExecutor() as pool:
        for node, agent in enumerate(pool.map(launch, range(2))):
            assert agent.returncode == 0 and agent.stdout.count(f"replica {node}:") == 2, agent.stderr


def test_long_commands_name_targets_scripts_and_flags_that_exist():
    """They take minutes. test_examples.py and test_benchmarks.py run them at a tiny size."""
    for command in _commands():
        if command[0] == "make":
            assert subprocess.run(["make", "--dry-run", *command[1:]], cwd=ROOT, capture_output=True).returncode == 0
        elif command[:2] == ["tpcompile", "run"]:
            assert cli.run.make_context("run", command[2:]).params["script"] in ("train.py", "my_package.train", "trl")
        elif command[:2] == ["pip", "install"]:
            assert f"\n{command[2].strip('.[]')} = [" in (ROOT / "pyproject.toml").read_text(encoding="utf-8")
        elif script := next((w for w in command if re.fullmatch(r"(benchmarks/\w+|examples/finetune)\.py", w)), None):
            source = (ROOT / script).read_text(encoding="utf-8")
            flags = [word for word in command[command.index(script) :] if word.startswith("--")]
            assert all(re.search(f'"(--)?{flag[2:]}"', source) for flag in flags), command
        else:
            assert command[:2] in (*(["tpcompile", name] for name in cli.main.commands), ["torchrun", "--nnodes"]) or (
                "examples/recipe.py" in command
            ), f"no test runs {command}"


def test_links_lead_somewhere():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for target, _, anchor in re.findall(r"\]\(([^)#]*)(#([^)]+))?\)", page.read_text(encoding="utf-8")):
            file = page.parent / target if target else page
            assert file.exists(), (page.name, target)
            if anchor:
                titles = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.M)
                assert anchor in {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}, anchor


def _section(name):
    """Return the part of the reference whose heading has this name, down to the next heading of its level."""
    heading = rf"^(#+) [^\n]*`{re.escape(name)}`[^\n]*\n(.*?)(?=^(?!\1#)#+ |\Z)"
    texts = (page.read_text(encoding="utf-8") for page in PAGES if page.parent.name == "reference")
    return "".join(body for text in texts for _, body in re.findall(heading, text, re.M | re.S))


@pytest.mark.parametrize(
    "name", [*tpcompile.__all__, "hf.Trainer", "hf.adapt", "accelerate.Accelerator", "lightning.Strategy"]
)
def test_reference_has_every_public_argument(name):
    public = operator.attrgetter(name)(tpcompile)
    if inspect.isclass(public) and issubclass(public, Exception):
        assert f"| `{name}` |" in (ROOT / "docs/reference/api.md").read_text(encoding="utf-8")
        return
    section = _section(name)
    found = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", section))))
    found |= (
        set(inspect.signature(tpcompile.parallelize).parameters) if "options of `parallelize`" in section else set()
    )
    named = [each.name for each in inspect.signature(public).parameters.values() if "VAR" not in each.kind.name]
    assert section and [argument for argument in named if argument not in found] == []


@pytest.mark.parametrize("command", cli.main.commands)
def test_reference_has_every_flag(command):
    found = re.findall(r"(?<![\w-])--?[\w-]+", _section(f"tpcompile {command}"))
    flags = [each for each in cli.main.commands[command].params if isinstance(each, click.Option)]
    assert [each.opts[0] for each in flags if not {*each.opts, *each.secondary_opts} & set(found)] == []
