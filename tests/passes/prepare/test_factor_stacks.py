"""PEFT's `target_parameters` on experts: the dense gradients, with no sum as large as a stack."""

import parity
import peft
import plain_models as plain
import pytest
import torch
import transformers
import zoo
from parity import BOTH, DP2, TP2, assert_close, compare_step, mesh_id, pair

import tpcompile
from tpcompile.passes.ir.facts import is_tensor, needs_grad, shape
from tpcompile.runtime.call.model import runtime_of

TARGETS = ["experts.gate_up_proj", "experts.down_proj", "mlp.gate.weight"]


def _adapted(name):
    base = zoo.build(name, layers=1, num_local_experts=3, intermediate_size=100, use_cache=False)
    return peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["q_proj"], target_parameters=TARGETS))


def _trained(mesh, name, folder, options):
    dense, model = pair(lambda: _adapted(name), mesh, **options)
    if options:
        model.gradient_checkpointing_enable()
        model.disable_input_require_grads()
    step = compare_step(mesh, dense, model, zoo.batch())
    (graph,) = (each.rewritten for each in runtime_of(model).last_graphs)
    stacks = [shape(node) for node in graph.nodes if is_tensor(node) and needs_grad(node) and len(shape(node)) == 3]
    assert all(4 in sizes for sizes in stacks if sizes[0] == 3)
    assert step.forward.sized(parity.ROWS * parity.TOKENS * zoo.WIDTH // mesh["dp"].size()) == 3
    assert ("all_to_all" in step.forward.counts) == bool(options)
    with model.disable_adapter(), dense.disable_adapter(), torch.no_grad():
        assert_close(model(**parity.own_rows(zoo.batch(), mesh)).loss, dense(**zoo.batch()).loss)

    tpcompile.export(folder / "adapter", model)
    tpcompile.export(folder / "merged", model, merge_lora=True)
    expected = dense(**zoo.batch()).loss.detach()
    assert_close(
        transformers.AutoModelForCausalLM.from_pretrained(folder / "merged")(**zoo.batch()).loss.detach(), expected
    )
    assert_close(
        peft.PeftModel.from_pretrained(dense.unload(), folder / "adapter")(**zoo.batch()).loss.detach(), expected
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "name", "options"),
    [pytest.param(TP2, "gpt-oss", {}, marks=pytest.mark.wide), (BOTH, "mixtral", {"expert_parallel": True})],
    ids=mesh_id,
)
def test_adapters_on_experts_train_export_and_merge(ranks, tmp_path, shape, name, options):
    ranks.run(_trained, shape, name, tmp_path, options)


class _Base(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix = plain.weight(plain.WIDTH, plain.WIDTH)

    def product(self, x):
        return x @ self.matrix

    def forward(self, x):
        return self.product(x)


class _Derived(_Base):
    def forward(self, x):
        return super().forward(x).tanh()


def _indirect(mesh):
    def build():
        config = peft.LoraConfig(r=4, target_modules=[], target_parameters=["body.matrix"])
        return peft.get_peft_model(plain.WithLoss(_Derived()), config)

    assert compare_step(mesh, *pair(build, mesh), plain.batch()).bytes_share == 0.5


def test_layer_that_reads_its_parameter_in_another_method(ranks):
    ranks.run(_indirect, DP2)
