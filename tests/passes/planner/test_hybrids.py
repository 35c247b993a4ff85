"""Linear attention, state-space layers and short convolutions are split by heads or channels."""

import pytest
import transformers as hf
import zoo
from parity import BOTH, ROWS, TOKENS, TP2, compare_step, pair
from ranks import wide

_SIZES = {"hidden_size": zoo.WIDTH, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "layer_types": ["linear_attention"]}
_DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
#: Each one's options, and the activation-sized all-reduces of its one layer.
HYBRIDS = {
    "qwen3_5_text": (_DELTA, 2),
    "qwen3_next": (_DELTA | {"num_experts": 0}, 2),
    "mamba2": ({"num_heads": 8, "head_dim": 12, "n_groups": 2, "state_size": 4, "chunk_size": 8}, 1),
    "mamba": ({"state_size": 4}, 1),
    "lfm2": ({"layer_types": ["conv"]}, 2),
}


def _step(mesh, name):
    options = _SIZES | HYBRIDS[name][0] | {"vocab_size": zoo.VOCABULARY, "num_hidden_layers": 1, "use_cache": False}
    config = hf.AutoConfig.for_model(name, **options)
    return compare_step(mesh, *pair(lambda: hf.AutoModelForCausalLM.from_config(config), mesh), zoo.batch(), 1e-4)


@pytest.mark.parametrize("name", wide(HYBRIDS, but=["qwen3_5_text", "mamba2"]))
def test_mixer_takes_one_all_reduce_each_way(ranks, name):
    for step in ranks.run(_step, TP2, name):
        assert step.work_share <= 0.6 and step.forward.counts["all_gather"] == 1  # the loss's
        size = ROWS * TOKENS * zoo.WIDTH
        assert step.forward.sized(size) == step.backward.sized(size) == HYBRIDS[name][1] + 1


@pytest.mark.wide
def test_linear_attention_on_both_axes(ranks):
    assert all(step.bytes_share < 0.3 for step in ranks.run(_step, BOTH, "qwen3_5_text"))
