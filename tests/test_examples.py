"""The examples run as their users start them."""

import json
import re

import peft
import pytest
import torch
import transformers
import words
import zoo
from commands import TORCHRUN, run


def losses(result):
    assert result.returncode == 0, result.stderr
    assert "FallbackWarning" not in result.stderr
    return {int(step): float(loss) for step, loss in re.findall(r"step +(\d+)  loss ([\d.]+)", result.stdout)}


@pytest.mark.slow
def test_finetune_saves_resumes_on_another_mesh_and_exports(tmp_path):
    text = tmp_path / "my text.txt"
    text.write_bytes("\ufeffÀ la carte, two ranks share the work.\r\n".encode() * 40)
    common = ["examples/finetune.py", "--model", "tiny", "--backend", "eager", "--lora", "--text", text, "--lr", 0.01]
    first = run(*common, "--steps", 10, "--save", tmp_path / "checkpoint")
    second = run(
        *common,
        "--steps",
        15,
        "--tp",
        1,
        "--dp",
        1,
        "--resume",
        tmp_path / "checkpoint",
        "--export",
        tmp_path / "adapter",
    )
    seen = losses(first) | losses(second)
    assert list(seen) == [1, 5, 10, 11, 15] and seen[1] > seen[10] > seen[11] > seen[15]
    assert re.search(
        r"dp=1 × tp=2.*attention, column.*tokens/s.*peak memory per rank: [\d,]+ MiB, [\d,]+ MiB", first.stdout, re.S
    )
    assert peft.PeftConfig.from_pretrained(tmp_path / "adapter").r == 16


@pytest.mark.wide
def test_finetune_runs_in_stages_and_shows_them():
    result = run("examples/finetune.py", "--model", "tiny", "--backend", "eager", "--pp", 2, "--steps", 5)
    first, last = losses(result).values()
    assert last < first and re.search(r"stage 0 \(this rank\): model.embed_tokens.*\n  stage 1: ", result.stdout)


@pytest.mark.slow
def test_failed_download_points_to_the_tiny_model(tmp_path):
    result = run("examples/finetune.py", HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path), HF_HUB_CACHE=str(tmp_path))
    assert result.returncode == 1 and "--model tiny" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.wide
@pytest.mark.parametrize(("example", "fall"), [("plain_torch", 0.5), ("distill", 0.95)])
def test_example_learns(example, fall):
    first, *_, last = losses(run(*TORCHRUN, f"examples/{example}.py", "--backend", "eager")).values()
    assert last < fall * first


@pytest.mark.wide
@pytest.mark.parametrize(("example", "flags"), [("sft", ["--max_length", 16]), ("grpo", ["--dp", 2])])
def test_trl_example_trains_and_saves_its_adapter(tmp_path, example, flags):
    for part in words.tokenizer(), zoo.build("llama", layers=1):
        part.save_pretrained(tmp_path / "base")
    files = ["--model", tmp_path / "base", "--output_dir", tmp_path / "out"]
    result = run(*TORCHRUN, f"examples/{example}.py", *files, *flags, "--max_steps", 2, "--backend", "eager")
    assert result.returncode == 0 and "FallbackWarning" not in result.stderr, result.stderr
    adapters = peft.load_peft_weights(tmp_path / "out")
    assert all(value.any() for key, value in adapters.items() if "down_proj" in key) and len(adapters) == 14


@pytest.mark.wide
def test_sft_example_takes_conversations_from_a_file_as_windows_saves_it(tmp_path):
    (tokenizer := words.tokenizer()).chat_template = "{% for m in messages %}{{ m['content'] }} end {% endfor %}"
    for part in tokenizer, zoo.build("llama", layers=1):
        part.save_pretrained(tmp_path / "base")
    chat = {"messages": [{"role": "user", "content": "w5 w6"}, {"role": "assistant", "content": "w7"}]}
    (tmp_path / "my chats.jsonl").write_text(f"{json.dumps(chat)}\r\n" * 4 + "\r\n", encoding="utf-8-sig", newline="")
    files = ["--model", tmp_path / "base", "--output_dir", tmp_path / "out", "--data", tmp_path / "my chats.jsonl"]
    flags = ["--packing", False, "--max_steps", 1, "--logging_steps", 1, "--backend", "eager"]
    result = run(*TORCHRUN, "examples/sft.py", *files, *flags)
    assert result.returncode == 0 and "'num_tokens': '10'" in result.stdout, result.stdout + result.stderr


@pytest.mark.wide
def test_vision_language_example_learns_on_both_axes():
    result = run(*TORCHRUN, "--nproc-per-node", 4, "examples/vision_language.py", "--backend", "eager")
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", result.stdout))
    assert result.returncode == 0 and last < 0.5 * first, result.stderr


@pytest.mark.wide
@pytest.mark.parametrize("flags", [["--lora", 4, "--tp", 2], []], ids=["lora", "full"])
def test_recipe_trains_and_exports(tmp_path, flags):
    zoo.save_tiny_pretrained(tmp_path / "base")
    (tmp_path / "text").write_text("3 4 5 6 7 " * 100)
    files = ["--model", tmp_path / "base", "--text", tmp_path / "text", "--output_dir", tmp_path / "out"]
    sizes = ["--tokens", 16, "--max_steps", 12, "--save_steps", 6, "--learning_rate", 0.01, "--backend", "eager"]
    result = run(*TORCHRUN, "examples/recipe.py", *files, *sizes, *flags)
    assert result.returncode == 0 and "FallbackWarning" not in result.stderr, result.stderr
    ids = torch.tensor([[3, 4, 5, 6, 7] * 3])
    before, after = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / folder)(ids, labels=ids).loss
        for folder in ("base", "out/merged" if flags else "out")
    )
    assert after < before - 0.2 and (tmp_path / "out" / "checkpoint-6").is_dir()
