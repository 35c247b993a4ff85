"""The lines that `suggest` prints run on real ranks, and make the job that it has estimated."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import zoo
from click.testing import CliRunner
from commands import ROOT, as_under_torchrun
from ranks import wide

import tpcompile
from tpcompile import api, cli
from tpcompile.inspection.models import ModelSpec
from tpcompile.runtime.setup.planning import plan_of
from tpcompile.runtime.setup.quantized import standing_in

#: A folder's name that would end a string, a line and a shell's word.
NAME = 'it\'s "a" $(model)\n; #'
SEQ = 8
FACTORIES = """
import torch, transformers
from beside import WIDTH

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(100, WIDTH)
        self.up, self.down = torch.nn.Linear(WIDTH, 4 * WIDTH), torch.nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, input_ids, labels=None):
        return (self.down(self.up(self.table(input_ids)).relu()).float().square().mean(),)

def net():
    return Net(), {"input_ids": torch.zeros(3, 8, dtype=torch.long)}

def llama():
    sizes = {"hidden_size": WIDTH, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=100, **sizes))
"""
#: A model, and the arguments of `suggest`.
JOBS = {
    "full": ("llama", {}),
    "lora": ("llama", {"lora": 2}),
    "qlora": ("llama", {"lora": 2, "quantize": "nf4-double"}),
    "mixture": ("mixtral", {"lora": 2, "quantize": "nf4"}),
    "copy": ("llama", {"reference": True}),
    "teacher": ("llama", {"lora": 2, "reference": "mixtral"}),
    "factory": ("models.py:net", {}),
    "factory-lora": ("models.py:llama", {"lora": 2}),
    "factory-copy": ("models.py:net", {"reference": True}),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("pasted") / NAME).mkdir()
    for name in "llama", "mixtral":
        zoo.build(name, hidden_size=128, intermediate_size=128).bfloat16().save_pretrained(folder / name)
    (folder / "models.py").write_text(FACTORIES)
    (folder / "beside.py").write_text("WIDTH = 16")
    return folder


def _printed(folder, job, *flags):
    """Return what the command prints for a job."""
    name, arguments = JOBS[job]
    command = ["suggest", str(folder / name), "--gpus", "2", "--seq", str(SEQ), *flags]
    for flag, value in arguments.items():
        command += [f"--{flag}"] + ([] if value is True else [str(folder / value if flag == "reference" else value)])
    result = CliRunner().invoke(cli.main, command, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def _after(text, heading):
    return text.partition(f"{heading}:\n\n")[2].partition("\n\n")[0]


def _weights(model):
    return {name: (tuple(each.shape), each.dtype, each.requires_grad) for name, each in model.named_parameters()}


def _take_a_step(_, code):
    """Return the weights, the mesh and the options that the lines have made, and the rows of the step."""
    with as_under_torchrun(), mock.patch.object(api, "region_compiler", lambda peers: None):
        exec(code, names := {})
    model, mesh = names["model"], names["mesh"]
    before = {name: value.clone() for name, value in tpcompile.full_state_dict(model).items()}
    ids = torch.randint(3, 100, (names["batch_size"], SEQ), generator=torch.Generator().manual_seed(0))
    for _ in range(names["accumulation"]):
        if "reference" in names:
            with torch.no_grad():
                assert names["reference"](input_ids=ids, labels=ids)[0].isfinite() and not names["reference"].training
        model(input_ids=ids, labels=ids)[0].backward()
    names["optimizer"].step()
    after = tpcompile.full_state_dict(model)
    assert model.training and all(value.isfinite().all() for value in after.values())
    assert any(not torch.equal(value, after[name]) for name, value in before.items())
    options = plan_of(model, "test").options
    assert "reference" not in names or plan_of(names["reference"], "test").options["param_dtype"] == torch.bfloat16
    rows = names["batch_size"] * names["accumulation"] * mesh["dp"].size()
    sizes = dict(zip(mesh.mesh_dim_names, mesh.shape, strict=True))
    return _weights(model), sizes, options, rows, "reference" in names


@pytest.mark.parametrize("job", wide(JOBS, but=["full", "qlora"]))
def test_printed_lines_train_the_model_that_was_estimated(two_ranks, folder, job):
    name, arguments = JOBS[job]
    code = _after(_printed(folder, job), "Begin train.py with")
    (weights, _, options, rows, has_reference), _ = two_ranks.run(_take_a_step, (1, 2), code)
    spec = ModelSpec(str(folder / name), 1, SEQ, arguments.get("lora"), None, arguments.get("quantize"))
    estimated, inputs = spec.model("meta", torch.bfloat16 if spec.lora else torch.float32)
    with standing_in(estimated):
        assert weights == _weights(estimated)
    assert options["param_dtype"] == torch.bfloat16 and rows == 2 * (len(inputs["input_ids"]) if inputs else 1)
    assert has_reference == ("reference" in arguments)


@pytest.mark.wide
@pytest.mark.parametrize("job", ["lora", "mixture"])
def test_lines_of_every_mesh_have_its_options_and_the_same_batch(two_ranks, folder, job):
    found = json.loads(_printed(folder, job, "--batch", "2", "--json"))
    assert any("pp" in each["mesh"] for each in found) and any(each["mesh"]["tp"] == 2 for each in found)
    for each in found:
        (_, sizes, options, rows, _), _ = two_ranks.run(_take_a_step, (1, 2), each["code"])
        assert (sizes, rows) == (each["mesh"], 4)
        assert all(str(options[name]) == str(value) for name, value in each["options"].items())


@pytest.mark.wide
def test_lines_of_a_pipeline_with_dealt_experts_run(ranks, folder):
    found = json.loads(_printed(folder, "mixture", "--gpus", "4", "--per-node", "2", "--json"))
    (both,) = (each for each in found if "pp" in each["mesh"] and "expert_parallel" in each["options"])
    (_, sizes, options, rows, _), *_ = ranks.run(_take_a_step, (2, 2), both["code"])
    assert (sizes, options["expert_parallel"], rows) == ({"pp": 2, "dp": 2, "tp": 1}, True, 4)


PREFERRING = f"""
import sys, tpcompile, trl
sys.path.insert(0, {str(ROOT / "tests")!r})
import words
rows, data = args.per_device_train_batch_size // 2, words.dataset(["prompt", "chosen", "rejected"], 8)
args = trl.DPOConfig(per_device_train_batch_size=rows, max_steps=1, save_strategy="no", bf16=False)
trainer = trl.DPOTrainer(model, reference, args, train_dataset=data, processing_class=words.tokenizer())
loss = trainer.train().training_loss
print(f"trained to {{loss:.1f}} in shards: {{'this rank' in tpcompile.summary(reference)}}")
"""
TRAINING = f"""
import torch, tpcompile
args.max_steps, args.save_strategy = 1, "no"
data = [{{"input_ids": row, "labels": row}} for row in torch.arange(3, 3 + 8 * {SEQ}).view(8, -1)]
loss = transformers.Trainer(model, args, train_dataset=data).train().training_loss
print(f"trained to {{loss:.0f}} in shards: {{'this rank' in tpcompile.summary(model)}}")
"""


def _in_a_shell(command, script, folder, **variables):
    """Kernels are not compiled, which would take minutes."""
    (folder / "train.py").write_text(script)
    variables |= {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    command = ["sh", "-c", command.replace("train.py", "--backend eager train.py")]
    result = subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, timeout=400
    )
    assert result.returncode == 0 and "reads all its weights" not in result.stderr, result.stderr[-4000:]
    return result


@pytest.mark.wide
@pytest.mark.parametrize("job", ["full", "lora", "qlora", "factory-lora"])
def test_printed_command_trains_a_script_with_the_printed_settings(folder, tmp_path, job):
    text = _printed(folder, job)
    script = "import transformers\n" + _after(text, "what the estimate assumes")
    result = _in_a_shell(_after(text, "Lightning"), script + TRAINING, tmp_path)
    assert result.stdout.count("trained to 5 in shards: True") == 2
    assert "param_dtype=torch.bfloat16" in result.stderr and "the global batch is 2 rows" in result.stderr


@pytest.mark.wide
def test_printed_command_shards_the_reference_of_dpo(folder, tmp_path):
    text = _printed(folder, "copy", "--batch", "2")
    result = _in_a_shell(_after(text, "Lightning"), _after(text, "what the estimate assumes") + PREFERRING, tmp_path)
    assert "its batch size is 1." in text
    assert result.stdout.count("trained to 0.7 in shards: True") == 2


@pytest.mark.wide
def test_command_for_several_nodes_runs_a_pipeline_as_two_agents_on_loopback(folder, tmp_path):
    (found,) = (x for x in json.loads(_printed(folder, "full", "--per-node", "1", "--json")) if "pp" in x["mesh"])
    with socket.create_server(("127.0.0.1", 0)) as server:
        command = found["command"].replace("29500", str(server.getsockname()[1]))

    def launch(node):
        (own := tmp_path / node).mkdir()
        return _in_a_shell(command, found["script"] + TRAINING, own, NODE=node, FIRST_NODE="127.0.0.1")

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(launch, "01")
    assert all("trained to 5 in shards: True" in agent.stdout for agent in (first, second))
    assert "running with pp=2" in first.stderr and "1 data ranks × 2 × 1 accumulated" in first.stderr


@pytest.mark.parametrize(
    ("job", "flags", "why"),
    [("mixture", ["--gpus", "1"], "leaves the experts out"), ("factory", ["--host-gib", "1e-6"], "would build all")],
)
def test_no_command_is_printed_that_would_not_run_as_estimated(folder, job, flags, why):
    text = _printed(folder, job, *flags)
    assert "tpcompile run --" not in text and why in " ".join(text.split()) and _after(text, "Begin train.py with")
