"""Batches with padding and a shared prompt, and the models that skip their tokens."""

import parity
import peft
import pytest
import torch
import zoo
from parity import assert_close, tokens_of

LENGTHS, PROMPT = (24, 13, 17, 14), 10


def wide_cases(*cases):
    return [pytest.param(*case if isinstance(case, tuple) else [case], marks=pytest.mark.wide) for case in cases]


def ragged_batch(lengths=LENGTHS, prompt=PROMPT, left=(0,) * 4, seed=0, counts_prompt=False):
    """Rows go on from one prompt, each with another token. `left` pads them on the left."""
    ids = torch.randint(3, 90, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(seed))
    ids[:, :prompt], ids[:, prompt] = ids[0, :prompt].clone(), 90 + torch.arange(len(lengths))
    places = torch.arange(ids.shape[1])
    mask = (places < torch.tensor(lengths)[:, None]) & (places >= torch.tensor(left[: len(lengths)])[:, None])
    labels = ids.masked_fill(~mask | (places < prompt * (not counts_prompt)), -100)
    return {"input_ids": ids.masked_fill(~mask, 100), "attention_mask": mask.long(), "labels": labels}


def distinct_tokens(lengths=LENGTHS, prompt=PROMPT):
    """A row's last token predicts nothing."""
    return prompt + sum(length - 1 - prompt for length in lengths)


def builder(name="llama", attention=None, layers=2, **changes):
    return lambda: zoo.build(name, attention, layers, use_cache=False, **changes)


def with_lora(build, **options):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj", "lm_head"], **options)
    return lambda: peft.get_peft_model(build(), config)


def same_step(dense, model, batch, mesh, reads_logits=True):
    own = parity.own_rows(batch, mesh)
    expected, actual = dense(**batch), model(**own)
    assert_close(actual.loss.detach(), expected.loss.detach(), "loss")
    for each in (expected, actual):
        each.loss.backward()
    parity.assert_same_gradients(model, dense, 1e-4)
    if reads_logits:
        assert_close(actual.logits.detach(), parity.own_rows(expected.logits.detach(), mesh), "logits", 1e-4)
    return tokens_of(model)
