"""transformers' architectures are right and really split, with no annotations."""

import copy

import parity
import pytest
import torch
import transformers as hf
import zoo
from parity import BOTH, DP2, ROWS, TOKENS, TP2, TP3, TP4, assert_close, compare_step, mesh_id, pair
from ranks import wide

import tpcompile
from tpcompile.tensors.sharded import stored_bytes

#: Activation-sized all-reduces each way: for each layer, and outside the layers (the table's, or the head's).
USUAL = (2, 1)
REDUCES = {
    **dict.fromkeys(["gpt-neox", "falcon", "falcon-grouped", "cohere", "phi", "gptj", "codegen"], (1, 1)),  # parallel
    **dict.fromkeys(["t5", "bart", "whisper"], (5, 2)),  # an encoder block, and a decoder block with three
    **dict.fromkeys(["vit", "dinov2", "beit"], (2, 0)),
    "albert": (2, 0),  # its table is narrower
}
ON_BOTH_AXES = list(zoo.MODELS)[: list(zoo.MODELS).index("mixtral") + 1]
#: Their layers differ, or share something. For the others one layer says as much, in half the time.
TWO_LAYERS = ("llama", "gemma2", "t5", "gpt-neo", "albert")


def _reduces(name, layers):
    per_layer, outside = REDUCES.get(name, USUAL)
    return per_layer * layers + outside


def _step(mesh, name, attention=None, padded=True, layers=zoo.LAYERS):
    with zoo.expected_breaks(name):
        return compare_step(
            mesh, *pair(lambda: zoo.build(name, attention, layers), mesh), zoo.batch(name, padded=padded)
        )


def _activation(name, dp):
    width = zoo.config_of(name).hidden_size
    return ROWS // dp * (17 if zoo.MODELS[name][1] == "image" else TOKENS) * width


@pytest.mark.parametrize("name", wide(zoo.MODELS, but=["llama", "gemma2", "phi3", "gpt2", "falcon", "bert", "vit"]))
def test_split_on_tp(ranks, name):
    layers = 2 if name in TWO_LAYERS else 1
    for step in ranks.run(_step, TP2, name, layers=layers):
        assert step.work_share <= 0.7
        assert step.forward.counts.get("all_gather", 0) <= 1 + (
            name == "whisper" and zoo.IS_OLD
        )  # the loss's, and its stem's
        if name != "swin":  # its stages differ in size
            size = _activation(name, 1)
            assert step.forward.sized(size) == step.backward.sized(size) == _reduces(name, layers)


@pytest.mark.parametrize("name", wide(ON_BOTH_AXES, but=["llama-1-kv-head"]))
def test_split_on_both_axes(ranks, name):
    for step in ranks.run(_step, BOTH, name, layers=1):
        assert step.work_share <= 0.7
        assert step.forward.sized(_activation(name, 2)) == _reduces(name, 1)
        assert step.bytes_share <= 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shape"),
    [("llama-9-heads", TP3), ("bloom", TP3), pytest.param("llama-9-heads", TP4, marks=pytest.mark.wide), ("phi3", TP4)]
    + [pytest.param(*case, marks=pytest.mark.wide) for case in [("t5", TP3), ("olmo2", TP4), ("falcon-grouped", TP4)]],
    ids=mesh_id,
)
def test_uneven_and_shared_heads(ranks, name, shape):
    for step in ranks.run(_step, shape, name, None, False, 1):
        assert step.work_share <= 0.45
        assert step.forward.counts["all_gather"] == 1


@pytest.mark.parametrize("name", wide(["llama-9-heads", "gemma2", "gpt2", "bert"], but=["llama-9-heads", "gpt2"]))
def test_written_out_attention(ranks, name):
    for step in ranks.run(_step, TP2, name, "eager", layers=1):
        assert step.work_share <= 0.7 and step.forward.counts == {"all_reduce": 3, "all_gather": 1}


def test_llama_block_sends_two_all_reduces_each_way_and_nothing_else(ranks):
    size = _activation("llama", 1)
    for step in ranks.run(_step, TP2, "llama", None, False):
        assert step.forward.collectives == [("all_reduce", size)] * (2 * zoo.LAYERS + 1) + [
            ("all_gather", 6 * ROWS * TOKENS)
        ]
        assert step.backward.collectives == [("all_reduce", size)] * (2 * zoo.LAYERS + 1)


def _ways_of_calling(mesh):
    dense, model = pair(lambda: zoo.build("llama", layers=1), mesh)
    batch = zoo.batch(padded=False)
    packed = batch | {"position_ids": torch.cat([torch.arange(4), torch.arange(7)]).repeat(ROWS, 1), "use_cache": False}
    embedded = {
        "inputs_embeds": torch.randn(ROWS, TOKENS, zoo.WIDTH, generator=torch.Generator().manual_seed(0)),
        "labels": batch["labels"],
    }
    for each in (packed, embedded):
        assert compare_step(mesh, dense, model, each).work_share <= 0.55

    def with_hidden_states(model, batch):
        output = model(**batch, output_hidden_states=True)
        assert [type(state) for state in output.hidden_states] == [torch.Tensor] * 2
        return output.loss + sum(state.square().mean() for state in output.hidden_states)

    assert compare_step(mesh, dense, model, batch, loss_of=with_hidden_states).work_share <= 0.55
    assert_close(
        model.model(batch["input_ids"]).last_hidden_state.detach(), dense.model(batch["input_ids"])[0].detach()
    )


@pytest.mark.wide
def test_packed_sequences_embeddings_hidden_states_and_the_inner_model(ranks):
    ranks.run(_ways_of_calling, TP2)


def _attentions(mesh):
    dense, model = pair(lambda: zoo.build("bert", "eager", layers=1), mesh)
    ours, theirs = (each(**zoo.batch("bert"), output_attentions=True).attentions[0] for each in (model, dense))
    assert type(ours) is torch.Tensor
    assert_close(ours.detach(), theirs.detach())


def test_attention_maps_are_returned_dense(ranks):
    ranks.run(_attentions, TP2)


def _checkpointed(mesh, name, backend, reentrant):
    def build():
        model = zoo.build(name, layers=1)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    step = compare_step(mesh, *pair(build, mesh, backend=backend), zoo.batch(name))
    assert step.work_share <= 0.6
    return step.backward.work / step.forward.work


@pytest.mark.parametrize(
    ("name", "shape", "reentrant"),
    [pytest.param("llama", BOTH, False, marks=pytest.mark.wide), ("gpt2", TP2, True)],
    ids=mesh_id,
)
def test_activation_checkpointing_recomputes(ranks, name, shape, reentrant):
    plain = ranks.run(_step, shape, name, layers=1)[0]
    for ratio in ranks.run(_checkpointed, shape, name, "eager", reentrant):
        assert ratio > 1.3 * plain.backward.work / plain.forward.work


def _published(mesh, name, kind, steps):
    dense = getattr(hf, kind).from_pretrained(name, dtype=torch.float32)
    model = tpcompile.from_pretrained(name, mesh, dtype=torch.float32, backend="eager", strict=True)
    assert type(model) is type(dense) and not model.training
    ids = hf.AutoTokenizer.from_pretrained(name)(["A compiler splits the dense model."], return_tensors="pt").input_ids
    batch = {"input_ids": ids, "labels": ids.flip(1)}
    assert_close(model(**batch).loss.detach(), dense(**batch).loss.detach(), "loss")
    stored = sum(map(stored_bytes, model.parameters())) / sum(map(stored_bytes, dense.parameters()))
    if not steps:
        return None, stored

    # Rounding grows with depth. So both are held against fp64, and ours may be about as far off as dense fp32.
    exact = copy.deepcopy(dense).double()
    shift = int(kind == "AutoModelForCausalLM")  # the model's own loss would go through fp32
    logits = exact(ids).logits[0, : ids.shape[1] - shift]
    torch.nn.functional.cross_entropy(logits, batch["labels"][0, shift:]).backward()
    actual, expected = (parity.measure(lambda each=each: each(**batch).loss.backward()) for each in (model, dense))
    gradients = [
        [p.grad.full_tensor() if each is model else p.grad for p in each.parameters()] for each in (model, dense, exact)
    ]
    errors = [
        torch.stack([(a - b).norm() for a, b in zip(each, gradients[2], strict=True)]).norm() for each in gradients[:2]
    ]
    norm = torch.stack([gradient.norm() for gradient in gradients[2]]).norm()
    assert errors[0] <= 4 * errors[1] <= 1e-3 * norm, (errors, norm)
    assert_close(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0), norm.float(), "gradient norm", 1e-4)
    return actual.work / expected.work, stored


@pytest.mark.parametrize(
    ("name", "kind", "steps"),
    [
        ("HuggingFaceTB/SmolLM2-135M", "AutoModelForCausalLM", True),
        ("distilbert/distilgpt2", "AutoModelForCausalLM", True),
        ("google-bert/bert-base-uncased", "AutoModelForMaskedLM", True),
        ("openai-community/gpt2", "AutoModelForCausalLM", False),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM", False),
    ],
)
@pytest.mark.wide
def test_published_model(ranks, name, kind, steps):
    for work, stored in ranks.run(_published, TP2, name, kind, steps):
        assert stored <= 0.6 and (work is None or work <= 0.6)


def _stored(mesh):
    model = hf.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    dense = sum(map(stored_bytes, model.parameters()))
    return sum(map(stored_bytes, tpcompile.parallelize(model, mesh, backend=None).parameters())) / dense


@pytest.mark.wide
def test_smollm2_stores_half_on_dp(ranks):
    assert ranks.run(_stored, DP2) == [0.5, 0.5]
