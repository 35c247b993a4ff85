"""Two nodes, which are network namespaces, train with the Trainer, lose ranks, restart and resume."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
import zoo
from commands import ROOT
from safetensors.torch import load_file

import tpcompile

ADDRESSES = ("10.201.0.1", "10.201.0.2")


@pytest.fixture
def nodes():
    if not (shutil.which("ip") and os.geteuid() == 0):
        pytest.skip("network namespaces need iproute2 and root")
    names = [f"tpcompile-{os.getpid()}-{node}" for node in range(2)]
    commands = [f"netns add {name}" for name in names]
    commands.append(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
    for name, address in zip(names, ADDRESSES, strict=True):
        commands += [
            f"-n {name} {rest}" for rest in (f"addr add {address}/24 dev wire", "link set wire up", "link set lo up")
        ]
    try:
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield names
    finally:
        for name in names:
            for process in subprocess.run(["ip", "netns", "pids", name], capture_output=True, text=True).stdout.split():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(process), signal.SIGKILL)
            subprocess.run(["ip", "netns", "delete", name])


def _launch(nodes, folder, *faults):
    folder.mkdir()
    torchrun = "-m torch.distributed.run --nnodes=2 --nproc-per-node=2 --max-restarts=4 --rdzv-backend=c10d"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "wire", "PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"}
    agents = []
    for node, (name, address) in enumerate(zip(nodes, ADDRESSES, strict=True)):
        place = f"--rdzv-endpoint={ADDRESSES[0]}:29400 --local-addr={address} --rdzv-conf=is_host={int(node == 0)}"
        command = ["ip", "netns", "exec", name, sys.executable, *f"{torchrun} {place}".split(), __file__]
        with (folder / f"node-{node}.log").open("w") as log:
            agents.append(subprocess.Popen([*command, folder, *faults], env=environment, stdout=log, stderr=log))
    statuses = [agent.wait(900) for agent in agents]
    assert statuses == [0, 0], [log.read_text()[-3000:] for log in folder.glob("*.log")]
    return load_file(folder / "final" / "model.safetensors"), (folder / "starts").read_text().split()


@pytest.mark.wide
def test_job_that_loses_ranks_restarts_and_ends_with_the_weights_of_an_unbroken_run(nodes, tmp_path):
    expected, starts = _launch(nodes, tmp_path / "unbroken")
    assert starts == ["None"]
    weights, starts = _launch(nodes, tmp_path / "broken", "step", "save")
    assert starts == ["None", "checkpoint-2", "checkpoint-4"]
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def _train(folder, faults):
    """A rank runs out of memory in the fourth step, and another is killed while the sixth is saved."""
    mesh = tpcompile.init_mesh(dp=2, tp=2)

    def strikes(fault, rank):
        is_due = fault in faults and mesh.get_rank() == rank and not (folder / fault).exists()
        if is_due:
            (folder / fault).touch()
        return is_due

    class Trainer(tpcompile.hf.Trainer):
        def training_step(self, *args):
            if self.state.global_step == 3 and strikes("step", 3):
                raise torch.OutOfMemoryError
            return super().training_step(*args)

        def _save_rng_state(self, output_dir):
            if self.state.global_step == 6 and strikes("save", 1):
                os.kill(os.getpid(), signal.SIGKILL)
            super()._save_rng_state(output_dir)

    torch.manual_seed(0)
    model = tpcompile.parallelize(zoo.build("llama", layers=1, attention_dropout=0.1), mesh, backend="eager")
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(zoo.VOCABULARY, (20, 8))]
    options = {"max_steps": 7, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 1e-2}
    trainer = Trainer(model, transformers.TrainingArguments(folder, use_cpu=True, **options), train_dataset=rows)
    checkpoint = trainer.last_checkpoint()
    if mesh.get_rank() == 0:
        with (folder / "starts").open("a") as starts:
            print(checkpoint and Path(checkpoint).name, file=starts)
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_model(folder / "final")


if __name__ == "__main__":
    _train(Path(sys.argv[1]), sys.argv[2:])
