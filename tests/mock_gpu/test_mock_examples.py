"""The demo and the recipe, as their users start them."""

import contextlib
import re
import runpy
import sys
from unittest import mock

import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
import words
import zoo
from accelerate.state import AcceleratorState
from commands import ROOT, TORCHRUN, run
from rehearsal import (
    GIB,
    LLAMA_8B,
    SMALL,
    as_first_rank,
    as_if_loaded,
    llama,
    mesh_of,
    steady,
    text,
    traced,
    training_step,
)

import tpcompile
from tpcompile.checkpoint import lazy, lazy_models


def _succeeded(result):
    assert result.returncode == 0, result.stderr
    assert not re.search(r"FallbackWarning|(torch\.distributed|tpcompile).*FutureWarning", result.stderr), result.stderr
    return result.stdout


@pytest.mark.wide
def test_demo_fine_tunes_smollm2_on_two_ranks():
    output = _succeeded(run("examples/finetune.py", MOCK_GPU_COUNT="2"))
    assert re.search(r"in torch.bfloat16.*dp=1 × tp=2.*step +30 .*MiB, [\d,]+ MiB", output, re.S)


@pytest.mark.wide
def test_demo_on_t4s_takes_fp16_and_saves_resumes_and_exports(tmp_path):
    demo, machine = ["examples/finetune.py", "--model", "tiny"], {"MOCK_GPU_COUNT": "2", "MOCK_GPU_SM": "75"}
    assert "in torch.float16" in _succeeded(run(*demo, "--steps", 3, "--dp", 2, "--save", tmp_path / "a", **machine))
    output = _succeeded(run(*demo, "--steps", 5, "--resume", tmp_path / "a", "--export", tmp_path / "b", **machine))
    assert re.findall(r"step +(\d+)", output) == ["4", "5"] and (tmp_path / "b" / "model.safetensors").exists()


def _recipe_files(folder, tokens):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    (folder / "text").write_text("a " * tokens)
    return ["--model", folder, "--text", folder / "text", "--output_dir", folder / "out"]


@pytest.mark.wide
@pytest.mark.parametrize("flags", [[], ["--lora", 16, "--tp", 2, "--fp16"]], ids=["bf16-dp", "fp16-lora-tp"])
def test_recipe_on_two_ranks_saves_resumes_and_exports(tmp_path, flags):
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL)).save_pretrained(tmp_path)
    command = [
        *TORCHRUN,
        "examples/recipe.py",
        *_recipe_files(tmp_path, 1024),
        "--tokens",
        64,
        "--save_steps",
        2,
        *flags,
    ]
    _succeeded(run(*command, "--max_steps", 2))
    _succeeded(run(*command, "--max_steps", 4, "--resume_from_checkpoint", tmp_path / "out" / "checkpoint-2"))
    assert (tmp_path / "out" / "checkpoint-4").is_dir()
    assert (tmp_path / "out" / ("merged" if flags else "") / "model.safetensors").exists()


class _TraceThirdStep(transformers.TrainerCallback):
    def __init__(self):
        self.stack = contextlib.ExitStack()

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 2:
            self.resting, self.trace = torch.cuda.memory_allocated(), self.stack.enter_context(traced())
        elif state.global_step == 3:
            self.stack.close()


def recipe_step(folder, flags):
    """The recipe on 8 GPUs with an 8B's shape. Only its weight files are neither read nor written."""
    shapes = llama(LLAMA_8B)
    shapes.config.save_pretrained(folder)
    safetensors.torch.save_file({}, folder / "model.safetensors", {"format": "pt"})
    stored = {key: lazy.of(each) for key, each in shapes.state_dict().items()}
    files, watcher = _recipe_files(folder, 128 * 4096), _TraceThirdStep()
    command = ["recipe.py", *files, "--max_steps", 3, "--save_strategy", "no", "--disable_tqdm", True, *flags]
    with (
        as_first_rank(8),
        mock.patch.object(sys, "argv", list(map(str, command))),
        mock.patch("tpcompile.checkpoint.files.tensors_in", return_value=stored),
        mock.patch("tpcompile.checkpoint.weights.read", lambda model, *_: as_if_loaded(model)),
        mock.patch.object(tpcompile, "export"),
        mock.patch.object(tpcompile.hf.Trainer, "save_model"),
        mock.patch.object(
            transformers.trainer, "DEFAULT_CALLBACKS", [*transformers.trainer.DEFAULT_CALLBACKS, watcher]
        ),
    ):
        (folder / "out" / "merged").mkdir(parents=True)
        try:
            runpy.run_path(str(ROOT / "examples" / "recipe.py"), run_name="__main__")
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
    return watcher.resting, watcher.trace


ROWS = re.findall(
    r"^\| (full|LoRA, rank 16) \| \d × (\d) \| (yes|no) \| ([\d.]+) \| ([\d.]+) \|$",
    (ROOT / "docs/guides/large-models.md").read_text(encoding="utf-8"),
    re.M,
)


def test_recipe_table_is_found():
    assert len(ROWS) == 7


@pytest.mark.wide
@pytest.mark.parametrize(("training", "tp", "checkpointing", "resting", "peak"), ROWS)
def test_recipe_table_gives_the_allocators_figures(tmp_path, training, tp, checkpointing, resting, peak):
    flags = ["--tp", tp, "--checkpointing", checkpointing, "--gradient_accumulation_steps", 4]
    before = torch.cuda.memory_allocated()
    held, trace = recipe_step(tmp_path, flags + ["--lora", 16] * (training != "full"))
    measured = [(size - before) / GIB for size in (held, trace.peak_bytes)]
    assert measured == pytest.approx([float(resting), float(peak)], abs=0.1)
    assert trace.counts["sync"] == 0 and not trace.unaligned


@pytest.mark.wide
@pytest.mark.parametrize(("job", "flags"), [("sft", []), ("accelerator", ["--tp", 2])])
def test_launcher_runs_a_script_on_every_gpu(tmp_path, job, flags):
    for part in words.tokenizer(), zoo.build("llama", layers=1):
        part.save_pretrained(tmp_path / "base")
    script = ["tests/launcher/unchanged.py", job, tmp_path / "base", tmp_path / "out", 2]
    result = run("-m", "tpcompile", "run", *flags, *script, MOCK_GPU_COUNT="2", PYTHONPATH="tests:.")
    output = _succeeded(result)
    assert "reads all its weights" not in result.stderr and list((tmp_path / "out").glob("*.safetensors"))
    assert flags or ("as estimated" in result.stderr and "stats/peak_gib" in output)


def test_lazy_model_moves_to_the_gpu_unread_and_stats_make_the_host_wait_for_nothing(tmp_path):
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL)).save_pretrained(tmp_path)
    with (
        mesh_of(dp=2, tp=2) as mesh,
        mock.patch.object(torch.cuda, "get_device_name", lambda *_: "NVIDIA H100 80GB HBM3"),
    ):
        before, found = torch.cuda.memory_allocated(), []
        with lazy_models.loading():
            model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="auto").bfloat16()
        assert model.device.type == "cuda" and torch.cuda.memory_allocated() - before < 2**16
        step = training_step(tpcompile.parallelize(model, mesh, backend="eager"))
        steady(lambda batch: (step(batch), found.append(tpcompile.stats(model))), text(2, 16))
    assert found[-1].tokens == 32 and 0 < found[-1].share_of_peak < 1 and found[-1].peak_bytes > 0
