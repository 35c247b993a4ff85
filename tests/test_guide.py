"""The fine-tuning guide and the search for a slow step, as a reader types them, with a tiny model."""

import json
import re
import shlex
import subprocess
import sys

import peft
import pytest
import torch
import transformers
import words
import zoo
from commands import ROOT
from safetensors.torch import load_file


def _blocks(page, language):
    text = (ROOT / "docs/guides" / page).read_text(encoding="utf-8")
    return re.findall(f"```{language}\n(.*?)```", text.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "base"), re.S)


def _run(folder, script, command):
    (folder / "train.py").write_text(script, encoding="utf-8")
    launcher = ["-m", "tpcompile", "run", "--backend", "eager"]
    arguments = [sys.executable, *launcher, *shlex.split(command)[2:], "--use_cpu", "--bf16", "False"]
    result = subprocess.run(arguments, cwd=folder, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr[-4000:]
    return result


@pytest.mark.slow
def test_reader_trains_resumes_exports_and_profiles(tmp_path, monkeypatch, capsys):
    (tokenizer := words.tokenizer()).chat_template = "{% for m in messages %}{{ m['content'] }} end {% endfor %}"
    for part in tokenizer, zoo.build("llama", layers=1):
        part.save_pretrained(tmp_path / "base")
    rows = words.dataset(["user", "assistant"], 64)
    chats = [{"messages": [{"role": role, "content": text} for role, text in row.items()]} for row in rows]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    script, exporting, chatting = _blocks("fine-tune.md", "py")
    explaining, profiling = _blocks("debugging.md", "py")
    _, train, resume, export = _blocks("fine-tune.md", "sh")

    first = _run(tmp_path, script.replace("trainer.train(", profiling + "trainer.train(") + explaining, train)
    for line in _blocks("fine-tune.md", "text")[0].splitlines():
        assert line in first.stderr.replace("backend=eager, ", "")
    logged = set(re.findall(r"stats/\w+", (ROOT / "docs/guides/debugging.md").read_text(encoding="utf-8")))
    assert logged - set(re.findall(r"stats/\w+", first.stdout)) == {"stats/share_of_peak"}  # which needs a GPU
    assert "Self CPU" in first.stdout and "gloo" in (tmp_path / "step-1.json").read_text()
    assert re.search("own gradient checkpointing.*of many sizes.*all-gather", " ".join(first.stdout.split()))
    assert re.search(r"^model.layers.0 +nothing +kept", first.stdout, re.M) and "L['" not in first.stdout
    unbroken = load_file(tmp_path / "run/adapter_model.safetensors")

    (tmp_path / "run/adapter_model.safetensors").unlink()
    _run(tmp_path, script, resume)
    narrowed = exporting.replace('"merged"', '"narrow"')
    _run(tmp_path, f"{script}{exporting}import torch\ntrainer.model.to(torch.bfloat16)\n{narrowed}", export)
    torch.testing.assert_close(load_file(tmp_path / "run/adapter_model.safetensors"), unbroken, rtol=0, atol=0)

    monkeypatch.chdir(tmp_path)
    ids, load = zoo.batch(padded=False)["input_ids"], transformers.AutoModelForCausalLM.from_pretrained
    merged = load("merged")(ids).logits
    torch.testing.assert_close(merged, peft.PeftModel.from_pretrained(load("base"), "run")(ids).logits)
    assert not torch.allclose(merged, load("base")(ids).logits, atol=1e-4)
    assert load("narrow", dtype="auto").dtype == torch.bfloat16
    torch.testing.assert_close(load("narrow", dtype=torch.float32)(ids).logits, merged, atol=0.02, rtol=0)
    exec(chatting, {})
    assert "assistant" in capsys.readouterr().out
