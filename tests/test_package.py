"""The package as a new user meets it: installed from a wheel or from git, outside the checkout."""

import shutil
import subprocess
import sys
import zipfile

import pytest
from commands import ROOT, TORCHRUN

EXTRAS = ("transformers", "peft", "accelerate")
JOB = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[2:]))  # these cannot be imported now
import torch, tpcompile
assert tpcompile.__file__.startswith(sys.argv[1]), tpcompile.__file__
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 4))
inputs = (torch.randn(3, 4),)
if not sys.argv[2:]:
    import peft
    model = peft.get_peft_model(model, peft.LoraConfig(r=1, target_modules=["0", "2"]))
    assert tpcompile.hf.Trainer
print(tpcompile.verify(model, tpcompile.init_mesh(tp=2), inputs), tpcompile.explain(model, 2, 1, inputs).html()[:15])
"""


def _run(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's source, as a git repository somewhere else."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("tpcompile", "passes"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    for step in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "."],
    ):
        _run("git", *step, cwd=folder)
    return folder


def _install_and_train(source, folder, hidden):
    _run(
        sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target=site", source, cwd=folder
    )
    (folder / "site" / "job.py").write_text(JOB)
    output = _run(sys.executable, *TORCHRUN, "site/job.py", folder / "site", *hidden, cwd=folder)
    assert output.count("equal the dense ones") == 2


@pytest.mark.slow
def test_wheel_holds_one_name_and_runs_without_the_extras(repository, tmp_path):
    _run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, repository, cwd=tmp_path)
    [wheel] = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.partition("/")[0].partition("-")[0] for name in names} == {"tpcompile"}
    sources = {path.relative_to(ROOT).as_posix() for path in (ROOT / "tpcompile").rglob("*.py")}
    assert sources | {"tpcompile/py.typed", "tpcompile/passes/planner/plan.py"} <= set(names)
    _install_and_train(wheel, tmp_path, EXTRAS)


@pytest.mark.wide
def test_git_url_runs_with_the_extras(repository, tmp_path):
    _install_and_train(f"git+{repository.as_uri()}", tmp_path, ())
