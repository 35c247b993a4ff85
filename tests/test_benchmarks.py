"""The race, at a tiny size. It fails by itself if its systems' losses differ."""

import sys

import pytest
import torch
import torch.distributed as dist
import zoo
from commands import ROOT, TORCHRUN, run

sys.path.insert(0, str(ROOT / "benchmarks"))
import batches
import measuring
import race
import systems
from workloads import WORKLOADS


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param(["chat"], marks=pytest.mark.slow),
        pytest.param(["pipeline"], marks=pytest.mark.wide),
        pytest.param(["llama", "llama-lora", "smol-lora"], marks=pytest.mark.wide),
        pytest.param(["groups", "packed", "moe", "llama-qlora"], marks=pytest.mark.wide),
        pytest.param(["chat-1b", "llama-8b-rank", "llama-8b-cp-rank", "groups-8b-dp-rank"], marks=pytest.mark.wide),
        pytest.param(["moe-ep", "llama-8b-dp", "llama-8b-tp", "llama-8b-cp"], marks=pytest.mark.wide),
    ],
    ids=lambda arguments: arguments[0],
)
def test_race_runs_at_a_small_size(tmp_path, arguments):
    flags = ["--device=cpu", "--smoke", "--repeats=1", "--profile=2", "--chart", tmp_path / "chart.png"]
    result = run("benchmarks/race.py", *arguments, *flags, *["--ranks=2"] * WORKLOADS[arguments[0]].scales)
    assert result.returncode == 0, result.stderr
    rows = [line[2:].split(" | ") for line in result.stdout.splitlines() if line.startswith("| ")][1:]
    assert {row[0] for row in rows if row[1].startswith("ours")} == set(arguments)
    assert all(float(row[2]) > 0 for row in rows) and result.stdout.count(" ms in ") == len(rows)
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_1f1b_has_the_dense_models_losses_and_gradients():
    names = "dense,1f1b+compile,1f1b+compile+whole,1f1b+even+chunked"
    result = run("benchmarks/race.py", "pipeline", f"--systems={names}", "--device=cpu", "--smoke", "--repeats=1")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("head", "starts"), [(0, [0, 4]), (1.4, [0, 5]), (20, [0, 8]), (1.4, [0, 2, 5, 7]), (20, [0, 6, 7, 8])]
)
def test_1f1bs_stages_share_the_blocks_with_the_head_counted(head, starts):
    stages = [systems.blocks_of_stage(rank, len(starts), 8, head) for rank in range(len(starts))]
    assert [stage.start for stage in stages] == starts and [stage.stop for stage in stages] == [*starts[1:], 8]


def test_race_refuses_a_system_whose_losses_are_right_and_whose_gradients_are_not():
    results = {name: {"losses": [2.0, 1.9], "norm": norm} for name, norm in (("fsdp2", 1.0), ("ours-dp", 1.1))}
    with pytest.raises(SystemExit, match=r"norm is 1\.1 with ours-dp"):
        race.check_numbers(results, WORKLOADS["llama-lora"], "cuda")


@pytest.mark.parametrize("kind", ["chat", "groups"])
def test_repacked_rows_have_the_padded_batchs_loss(kind):
    model, padded = zoo.build("llama", layers=1, use_cache=False), batches.drawn(kind, 8, 64, zoo.VOCABULARY)
    packed = batches.repacked(padded, 2)
    assert batches.counted(packed) == batches.counted(padded) and len(packed["labels"]) == (4 if kind == "chat" else 8)
    torch.testing.assert_close(model(**packed).loss, model(**padded).loss)


def test_half_of_chat_is_padding_and_each_group_shares_its_prompt():
    assert batches.drawn("chat", 8, 512, 100)["attention_mask"].sum() == 2030
    ids = batches.drawn("groups", 16, 512, 100)["input_ids"]
    assert len(ids[:, :320].unique(dim=0)) == 2 and len(ids[:, 320:340].unique(dim=0)) == 16


def test_device_is_idle_only_where_no_stream_has_a_kernel():
    kernels = [(12, 13, "late"), (0, 10, "long"), (2, 3, "beside"), (5, 11, "overlapping"), (13, 14, "next")]
    assert [" ".join(line.split()) for line in measuring.timeline(kernels, 16, 1)] == [
        "19.0 ms in 5 kernels, of a profiled step of 16.0 ms",
        "10.00 ms 1 × long",
        "Idle: 2.0 ms at the step's ends, and 1.0 ms before these kernels",
        "1.00 ms 1 × late",
    ]


def _timing_a_step_that_compiles(mesh):
    def step(sizes):
        compiled, sizes = torch.compile(lambda x: x + 1, backend="eager", dynamic=False), iter(sizes)
        return lambda: compiled(torch.ones(next(sizes)))

    assert len(measuring.alternating({"settles": step([1, 2, 2, 2])}, 2, "cpu")["settles"]) == 2
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="keeps compiling"):
        measuring.alternating({"never settles": step(range(1, 9))}, 1, "cpu")


def test_no_round_in_which_a_system_compiles_is_timed(two_ranks):
    two_ranks.run(_timing_a_step_that_compiles, (1, 2))


def _counting_bytes(mesh):
    def step():
        dist.all_reduce(torch.ones(100))
        dist.broadcast(torch.ones(10, dtype=torch.int64), 0)
        (dist.recv if dist.get_rank() else dist.send)(torch.ones(1000, dtype=torch.bfloat16), 1 - dist.get_rank())

    assert measuring.collectives(step) == (3, 480 if dist.get_rank() else 2480)


def test_bytes_of_collectives_and_sends_are_counted(two_ranks):
    two_ranks.run(_counting_bytes, (1, 2))


@pytest.mark.wide
def test_generation_is_timed(tmp_path):
    zoo.save_tiny_pretrained(tmp_path)
    flags = ["--model", tmp_path, "--dp=2", "--caches=dynamic", "--tokens=2", "--repeats=1"]
    result = run(*TORCHRUN, "benchmarks/generation.py", *flags)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.splitlines()[-1].split(" | ")[3]) > 0
