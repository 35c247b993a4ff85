"""`generate` on a mesh: the dense model's tokens, and what a step sends, checks and compiles."""

import copy
from unittest import mock

import parity
import pytest
import torch
import torch.distributed as dist
import transformers
import zoo
from parity import BOTH, CP2, CP_TP, DP2, DP_CP, ONE, TP2, TP3, TP4, assert_close, mesh_id, own_rows, pair
from ranks import wide, wide_rows
from torch._dynamo.utils import counters

import tpcompile
from tpcompile.capture import lower
from tpcompile.passes.joint import pipeline as joint
from tpcompile.runtime.call import gathering

CACHES = ("dynamic", "static")
GREEDY = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}


def _prompts(name="llama", padded=True, tokens=5):
    batch = zoo.batch(name, tokens=tokens)
    if "input_ids" not in batch:
        return {"input_features": batch["input_features"]}
    mask = torch.arange(tokens) >= padded * (torch.arange(len(batch["input_ids"]))[:, None] % 3)
    return {"input_ids": batch["input_ids"].masked_fill(batch["input_ids"] == 100, 7), "attention_mask": mask.long()}


def _pair(build, mesh, **options):
    return (each.eval() for each in pair(build, mesh, **options))


def _same_as_dense(dense, model, prompts, tokens=6, tolerance=2e-5, **options):
    options |= {"max_new_tokens": tokens, "min_new_tokens": tokens, **GREEDY}
    ours, theirs = (each.generate(**prompts, **options) for each in (model, dense))
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_close(torch.stack(ours.logits), torch.stack(theirs.logits), "logits", tolerance)
    return ours, theirs


def _keys(output):
    cache = output.past_key_values
    return getattr(cache, "self_attention_cache", cache).layers[-1].keys


def _graphs():
    return counters["stats"]["unique_graphs"]


def _greedy(mesh, cache, name="llama-9-heads", layers=6, **options):
    dense, model = _pair(lambda: zoo.build(name, layers=layers), mesh, **options)
    prompts, before = own_rows(_prompts(name), mesh), _graphs()
    with mock.patch.object(lower, "lower", side_effect=lower.lower) as lowered:
        ours, theirs = _same_as_dense(dense, model, prompts, 20, cache_implementation=cache)
    assert _graphs() - before == 2
    products = [sum(node.op == "get_attr" for node in call.args[0].graph.nodes) for call in lowered.call_args_list]
    assert all(0 < count < 2 * layers for count in products), "the blocks share one trace, and are folded"
    heads = getattr(_keys(ours), "local", _keys(ours)).shape[1]
    assert_close(_keys(ours), _keys(theirs))

    def sent(tokens):
        request = {"max_new_tokens": tokens, "min_new_tokens": tokens, "cache_implementation": cache}
        model.generate(**prompts, **request)
        with parity.exchanges() as exchanges:
            measured = parity.measure(lambda: model.generate(**prompts, **request))
        return measured.counts, measured.checks, exchanges.call_count

    (few, *checks), (more, *more_checks) = sent(3), sent(4)
    assert checks == more_checks
    return heads, {kind: count - few.get(kind, 0) for kind, count in more.items() if count != few.get(kind, 0)}


#: A step's collectives: the table's sum, two for each block, and the logits. On the CPU, the sums are gathered.
OVER_TP = {"all_gather": 14}
CASES = [
    (TP2, [2, 1], OVER_TP),
    (DP2, [3, 3], {}),
    (CP2, [3, 3], {"broadcast": 1}),
    (parity.PP2, [3, 3], {"broadcast": 1}),
    (BOTH, [2, 1, 2, 1], OVER_TP),
    (CP_TP, [2, 1, 2, 1], OVER_TP | {"broadcast": 1}),
    (DP_CP, [3] * 4, {"broadcast": 1}),
    ((2, 1, 1), [3, 3], {}),
    (parity.PP_TP, [2, 1, 2, 1], OVER_TP | {"broadcast": 1}),
    (parity.PP_DP, [3] * 4, {"broadcast": 1}),
    (parity.PP_CP, [3] * 4, {"broadcast": 2}),
]


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize(
    ("shape", "heads", "step"),
    [*CASES[:4], *wide_rows(*CASES[4:])],
    ids=mesh_id,
)
def test_two_graphs_give_the_dense_tokens_and_a_step_sends_no_weight(ranks, shape, heads, step, cache):
    assert ranks.run(_greedy, shape, cache) == [(count, step) for count in heads]


def _architecture(mesh, name, options):
    dense, model = _pair(lambda: zoo.build(name, layers=4), mesh)
    for cache in CACHES:
        _same_as_dense(dense, model, own_rows(_prompts(name), mesh), 9, cache_implementation=cache, **options)


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("mistral", TP2, {}),
        *wide_rows(
            ("llama", TP4, {"num_beams": 3}),
            ("llama-1-kv-head", TP3, {"num_return_sequences": 2, "num_beams": 2}),
            ("llama-tied", BOTH, {}),
            ("gemma2", BOTH, {}),
            ("gpt2", TP2, {}),
            ("qwen3-moe", BOTH, {}),
            ("deepseek-v3", TP2, {}),
            ("t5", BOTH, {}),
            ("bart", TP2, {"num_beams": 2}),
            ("whisper", TP2, {}),
            ("llama-tied", parity.PP3, {"num_beams": 2}),
            ("t5", parity.PP2, {}),
        ),
    ],
    ids=mesh_id,
)
def test_other_architectures_and_searches(ranks, name, shape, options):
    ranks.run(_architecture, shape, name, options)


def _with_options(mesh, name, options):
    build = (lambda: zoo.adapted("llama", layers=4)) if name == "lora" else lambda: zoo.build(name, layers=4)
    dense, model = _pair(build, mesh, **options)
    prompts = own_rows(_prompts(), mesh)
    for cache in CACHES:
        _same_as_dense(dense, model, prompts, cache_implementation=cache)
    few, more = (
        parity.measure(lambda n=n: model.generate(**prompts, max_new_tokens=n, min_new_tokens=n)) for n in (3, 4)
    )
    parity.compare_step(mesh, dense.train(), model.train(), zoo.batch())
    return len(more.collectives) - len(few.collectives)


@pytest.mark.parametrize(
    ("name", "shape", "options", "sent"),
    [
        ("qwen3-moe", DP2, {"expert_parallel": True}, 0),
        *wide_rows(
            ("lora", BOTH, {"sequence_parallel": True}, 10),
            ("llama", DP2, {"offload": True}, 0),
            ("llama", ONE, {"offload": True}, 0),
            ("llama", DP2, {"memory_budget": 1.0}, 0),
            ("llama", DP2, {"recompute": "full", "same_path": True}, 0),
        ),
    ],
    ids=mesh_id,
)
def test_options_compose_and_training_goes_on(ranks, name, shape, options, sent):
    assert set(ranks.run(_with_options, shape, name, options)) == {sent}


def _without_room(mesh, cache):
    dense, model = _pair(lambda: zoo.build("llama"), mesh)
    prompts = own_rows(_prompts(), mesh)
    stop = dense.generate(**_prompts(), max_new_tokens=2, do_sample=False)[:2, -1].tolist()
    options = {"max_new_tokens": 7, "do_sample": False, "eos_token_id": stop, "cache_implementation": cache}
    room = 2**40 if dist.get_rank() else 2**10
    with mock.patch.object(gathering, "memory_of_rank", lambda device: room):
        model.generate(**prompts, **options)
        measured = parity.measure(lambda: model.generate(**prompts, **options))
    assert torch.equal(measured.result, dense.generate(**prompts, **options))
    return measured.result.shape[1], measured.counts["all_gather"]


@pytest.mark.parametrize("cache", wide(CACHES, but=["dynamic"]))
def test_if_one_rank_has_no_room_all_gather_for_each_token_and_finish_together(ranks, cache):
    (short, sent), (long, also_sent) = ranks.run(_without_room, DP2, cache)
    assert short < long == 12 and sent == also_sent >= 7 * 4


def _shared_prompt(mesh, cache):
    dense, model = _pair(lambda: zoo.build("llama"), mesh)
    apart = torch.randint(3, 99, (8, 32), generator=torch.Generator().manual_seed(0))

    def work(ids):
        prompts = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        _same_as_dense(dense, model, prompts, 3, cache_implementation=cache)
        return parity.measure(lambda: model.generate(**prompts, max_new_tokens=1, cache_implementation=cache)).work

    return work(apart[:1].repeat(8, 1)) / work(apart)


@pytest.mark.parametrize("cache", CACHES)
def test_a_prompt_that_rows_share_is_run_once(ranks, cache):
    assert max(ranks.run(_shared_prompt, TP2, cache)) < 0.3


def _compiled_regions(mesh, cache):
    def build():
        model = zoo.adapted("llama", layers=7)
        model.enable_input_require_grads()  # as TRL does
        return model

    ids = torch.arange(3, 35).repeat(4, 1)
    with mock.patch.object(joint, "compile_region", side_effect=lambda module, *rest: module.forward) as compiled:
        dense, model = _pair(build, mesh, backend="inductor")
        _same_as_dense(dense, model, {"input_ids": ids}, 4, cache_implementation=cache)
    assert model.get_input_embeddings()(ids).requires_grad
    regions = [call.args[0].graph.nodes for call in compiled.call_args_list]
    return [count for nodes in regions if (count := sum("attention" in str(node.target) for node in nodes))]


@pytest.mark.parametrize("cache", wide(CACHES, but=["static"]))
def test_one_block_is_compiled_for_the_prompt_and_one_for_the_steps(ranks, cache):
    assert ranks.run(_compiled_regions, TP2, cache) == [[1, 1]] * 2


def _own_static_cache(mesh):
    dense, model = _pair(lambda: zoo.build("llama", layers=3), mesh)
    caches = {each: transformers.StaticCache(dense.config, max_cache_len=16) for each in (dense, model)}
    ids = _prompts(tokens=9)["input_ids"]

    def feed(columns):
        with torch.no_grad():
            ours, theirs = (each(ids[:, columns], past_key_values=caches[each]).logits for each in (model, dense))
        assert_close(ours, theirs)
        assert_close(caches[model].layers[-1].values, caches[dense].layers[-1].values)

    for _ in range(2):
        feed(slice(0, 4)), feed(slice(4, 5))
        counts = parity.measure(lambda: feed(slice(5, 6))).counts
        assert counts == {"all_reduce": 7, "all_gather": 2}, "the logits, and the values that `feed` compares"
        kept = copy.deepcopy(caches[model])
        feed(slice(6, 7))
        assert not kept.layers[0].keys.full_tensor()[:, :, 6].any()
        for cache in caches.values():
            cache.reset()
    feed(slice(0, 4))
    views = [cache.layers[0].keys[:, :, 2:6] for cache in caches.values()]
    for view in views:
        view.mul_(2)
    feed(slice(4, 5)), feed(slice(5, 6))
    assert_close(*reversed(views))


def test_a_static_cache_in_the_users_own_loop_stays_split_and_its_views_stay_true(ranks):
    ranks.run(_own_static_cache, TP2)


def _continuing(mesh):
    dense, model = _pair(lambda: zoo.build("llama"), mesh)
    results = []
    for each in (dense, model):
        cache, options = (
            transformers.StaticCache(dense.config, max_cache_len=24),
            {"max_new_tokens": 4, "do_sample": False},
        )
        cache.early_initialization(4, 2, 12, torch.float32, torch.device("cpu"))
        first = each.generate(**_prompts(padded=False), past_key_values=cache, **options)
        more = torch.cat([first, first[:, :3]], 1)
        results.append(each.generate(more, attention_mask=torch.ones_like(more), past_key_values=cache, **options))
    assert torch.equal(*results)
    return cache.layers[0].keys.local.shape[1]


@pytest.mark.wide
def test_a_second_turn_goes_on_from_the_users_static_cache(ranks):
    assert ranks.run(_continuing, TP2) == [1, 1]


def _steered(mesh):
    def steering(model):
        def process(ids, scores):
            model.model.layers[2].self_attn.scaling = 3.0 if ids.shape[1] > 8 else 12**-0.5
            return scores

        return transformers.LogitsProcessorList([process])

    dense, model = _pair(lambda: zoo.build("llama", layers=4), mesh)
    options = {"max_new_tokens": 7, "min_new_tokens": 7, **GREEDY}
    ours, theirs = (each.generate(**_prompts(), logits_processor=steering(each), **options) for each in (model, dense))
    assert_close(torch.stack(ours.logits), torch.stack(theirs.logits))
    for each in (dense, model):
        each.model.layers[3].self_attn.scaling = 2.0
    _same_as_dense(dense, model, _prompts())


def test_a_block_may_change_between_steps_and_between_requests(ranks):
    ranks.run(_steered, ONE)


def _shrinking(module, args):
    module.weight.data.mul_(0.9)


def _writing(mesh):
    def build():
        model = zoo.build("llama", layers=1)
        model.model.norm.register_forward_pre_hook(_shrinking)
        return model

    dense, model = _pair(build, mesh, strict=False)
    with pytest.warns(tpcompile.FallbackWarning):
        _same_as_dense(dense, model, own_rows(_prompts(), mesh), 3)


def test_a_model_whose_forward_writes_to_a_weight_still_generates(ranks):
    ranks.run(_writing, DP2)


def _peers_apart(mesh):
    _, model = _pair(lambda: zoo.build("llama", layers=1), mesh)
    with pytest.raises(ValueError, match="tp peers were given different batches"):
        model.generate(_prompts()["input_ids"] + dist.get_rank(), max_new_tokens=3)
    with pytest.raises(ValueError, match="tp peers have generated different tokens"):
        model.generate(**_prompts(), max_new_tokens=3, min_new_tokens=3, sequence_bias={(5 + dist.get_rank(),): 99.0})


def test_peers_that_start_or_end_with_other_tokens_are_told(ranks):
    ranks.run(_peers_apart, TP2)


def _compiled_by_transformers(mesh):
    dense, model = _pair(lambda: zoo.build("llama"), mesh)
    everywhere = transformers.CompileConfig(backend="eager", mode=None)
    everywhere._compile_all_devices = True
    options = {"cache_implementation": "static", "compile_config": everywhere, "max_new_tokens": 4, "do_sample": False}
    model.generate(**_prompts(), **options)
    measured = parity.measure(lambda: model.generate(**_prompts(), **options))
    assert torch.equal(measured.result, dense.generate(**_prompts(), max_new_tokens=4, do_sample=False))
    return measured.counts


def test_transformers_does_not_compile_the_model_again(ranks):
    assert ranks.run(_compiled_by_transformers, TP2) == [{"all_reduce": 5, "all_gather": 1 + 3 * 6}] * 2
