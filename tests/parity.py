"""Compare a parallelized model with the dense one, and measure what it did. These run on the ranks."""

import copy
import math
from collections import Counter
from dataclasses import dataclass
from unittest import mock

import torch
from ranks import names_of
from torch.utils._pytree import tree_map_only

import tpcompile
from tpcompile.distributed.ledger import Ledger
from tpcompile.distributed.mesh import axes_of
from tpcompile.ops.sparse_attention import sparse_attention
from tpcompile.passes.ir.graph import arg, aten
from tpcompile.passes.joint import pipeline as joint
from tpcompile.passes.tokens.choosing import Tokens
from tpcompile.runtime.call import skipping
from tpcompile.runtime.call.model import runtime_of
from tpcompile.runtime.in_step import fingerprints
from tpcompile.tensors.sharded import stored_bytes

ONE, TP2, TP3, TP4, DP2, BOTH = (1, 1), (1, 2), (1, 3), (1, 4), (2, 1), (2, 2)
CP2, CP3, CP_TP, DP_CP = (1, 1, 2, 1), (1, 1, 3, 1), (1, 1, 2, 2), (1, 2, 2, 1)
PP2, PP3, PP4 = (2, 1, 1, 1, 1), (3, 1, 1, 1, 1), (4, 1, 1, 1, 1)
PP_TP, PP_CP, PP_DP, PP_REPLICAS = (2, 1, 1, 1, 2), (2, 1, 1, 2, 1), (2, 1, 2, 1, 1), (2, 2, 1, 1, 1)
ROWS, TOKENS = 4, 11
_ITEM_BYTES = {
    "float": 4,
    "double": 8,
    "long int": 8,
    "unsigned char": 1,
    "bool": 1,
    "c10::BFloat16": 2,
    "c10::Half": 2,
}


def mesh_id(shape):
    if isinstance(shape, tuple):
        sizes = [
            f"{name}{size}" for name, size in zip(names_of(shape), shape, strict=True) if size > 1 or len(shape) < 5
        ]
        return "-".join(sizes).replace("dp_replicate", "replicas")


def randomized(model, seed=0):
    """No zero bias or adapter, and no norm weight of one, that could hide a mistake."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            scale = 0.1 if parameter.ndim < 2 else 0.5 / math.sqrt(parameter.shape[-1])
            parameter.add_(torch.randn(parameter.shape, generator=generator) * scale)
    return model


def outlined():
    """With `backend="inductor"`, runs all the passes, and then each region as they leave it."""
    return mock.patch.object(joint, "compile_region", lambda module, *rest: module.forward)


def pair(build, mesh, finish=lambda dense: None, **options):
    """The dense model, and a parallelized one that each rank built from another seed."""
    rank = torch.distributed.get_rank()
    torch.manual_seed(0)
    finish(dense := randomized(build()))
    torch.manual_seed(rank)
    model = copy.deepcopy(dense) if rank == 0 else randomized(build(), rank)
    model = tpcompile.parallelize(model, mesh, **{"backend": "eager", "strict": True, **options})
    return dense.to(mesh.device_type), model


def on_device(batch, mesh):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(mesh.device_type), batch)


def peers(mesh):
    return math.prod(mesh[name].size() for name in mesh.mesh_dim_names if name in ("pp", "cp", "tp"))


def own_rows(batch, mesh):
    data = axes_of(mesh).data
    return tree_map_only(torch.Tensor, lambda tensor: tensor.chunk(data.size)[data.rank].clone(), batch)


def loss_of(model, batch):
    output = model(**batch)
    return output if isinstance(output, torch.Tensor) else output["loss"]


def assert_close(actual, expected, what="", tolerance=2e-5, scale=None):
    """Within fp32 rounding, relative to the largest element."""
    actual = actual.full_tensor() if hasattr(actual, "full_tensor") else actual
    assert actual.shape == expected.shape and actual.dtype == expected.dtype, f"{what}: {actual!r} is not like dense"
    if expected.numel():
        error, size = (actual - expected).abs().max().item(), scale or expected.abs().max().item()
        assert error <= tolerance * size, f"{what}: off by {error:.3g}, where the largest element is {size:.3g}"


def assert_same_gradients(model, dense, tolerance=2e-5):
    largest = max(p.grad.abs().max().item() for p in dense.parameters() if p.grad is not None and p.numel())
    for (name, ours), theirs in zip(model.named_parameters(), dense.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None), f"{name}: only one of the gradients is None"
        if theirs.grad is not None and theirs.numel():  # some, like a key's bias, are zero but for rounding
            scale = max(theirs.grad.abs().max().item(), largest / 100)
            assert_close(ours.grad, theirs.grad, f"gradient of {name}", tolerance, scale)


def assert_as_close_as_autocast(mesh, dense, model, batch, dtype):
    """Half precision has no one right result. So our error against fp32 must be about that of dense autocast."""
    scale, gradients = 1024 if dtype == torch.float16 else 1, []
    runs = (dense, batch, False), (dense, batch, True), (model, own_rows(batch, mesh), False)
    for module, rows, casts in runs:
        module.zero_grad()
        with torch.autocast(mesh.device_type, dtype, casts):
            loss = module(**rows).loss
        (loss * scale).backward()
        gradients.append({name: p.grad for name, p in module.named_parameters() if p.requires_grad})
    exact, theirs, ours = gradients
    for name, gradient in exact.items():
        error, allowed = (ours[name].full_tensor() - gradient).norm(), (theirs[name] - gradient).norm()
        allowed = 3 * (allowed + torch.finfo(dtype).eps * gradient.norm())
        assert error <= allowed, f"the gradient of {name} is off by {error:.3g}, and at most {allowed:.3g} is rounding"


@dataclass
class Measured:
    #: (kind, elements sent) for each collective that gloo ran, but for those in which dp ranks compare their graphs.
    collectives: list
    #: The bytes of each.
    bytes: list
    #: Multiplications in matrix products and attention.
    work: int
    result: object
    #: The all-gathers in which tp peers compared a sample. They are not among the others.
    checks: int
    #: Multiplications in the forward of convolutions.
    convolved: float

    @property
    def counts(self):
        return dict(Counter(kind for kind, _ in self.collectives))

    def sized(self, elements, kind="all_reduce"):
        return self.collectives.count((kind, elements))


def work_of(name, shapes):
    """An op that is being traced with symbolic sizes has no shapes, and does none."""
    if name in ("aten::mm", "aten::bmm") and all(shapes[:2]):
        return math.prod(shapes[0]) * shapes[1][-1]
    if name in ("aten::addmm", "aten::addmm_", "aten::baddbmm") and all(shapes[1:3]):
        return math.prod(shapes[1]) * shapes[2][-1]
    if name == "aten::_scaled_dot_product_flash_attention_for_cpu" and all(shapes[:2]):
        return 2 * math.prod(shapes[0]) * shapes[1][-2]
    return 0


def _convolved(event):
    if event.name() != "aten::convolution":
        return 0
    (rows, _, *space), weight = event.shapes()[:2]
    return rows * math.prod(space) * math.prod(weight) / math.prod(event.concrete_inputs()[3])


def measure(function):
    """From the profiler, so it does not rest on any bookkeeping of the product's."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        result = function()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    sent = [event for event in events if event.name().startswith("gloo:") and event.shapes()]
    samples = [([fingerprints.LENGTH * ranks], "double") for ranks in (1, 2)]  # on each axis of peers in turn
    checks = [event for event in sent if (event.shapes()[0], event.dtypes()[0]) in samples]
    sent = [event for event in sent if not any(event is check for check in checks)]
    calls = [(event.name()[5:], math.prod(event.shapes()[0])) for event in sent]
    sizes = [count * _ITEM_BYTES[event.dtypes()[0]] for event, (_, count) in zip(sent, calls, strict=True)]
    work = sum(work_of(event.name(), event.shapes()) for event in events)
    return Measured(calls, sizes, work, result, len(checks), sum(map(_convolved, events)))


@dataclass
class Step:
    forward: Measured
    backward: Measured
    work_share: float
    bytes_share: float


def exchanges():
    """Counts the exchanges for which the hosts wait, once for each axis."""
    return mock.patch.object(Ledger, "exchange", autospec=True, side_effect=Ledger.exchange)


def whole_batches():
    """No tokens are skipped in this block, so that work and collectives have the sizes of the whole batch."""
    return mock.patch.object(skipping, "choose", lambda *args: Tokens([]))


def compare_step(mesh, dense, model, batch, tolerance=2e-5, loss_of=loss_of, measuring=whole_batches):
    """One forward and backward must give the loss and every gradient of the dense model on the joined batch.

    The first step skips what tokens it can. The one that is measured runs under `measuring`.
    """
    dense.zero_grad(), model.zero_grad()
    expected = measure(lambda: (loss := loss_of(dense, batch), loss.backward())[0])
    own = own_rows(batch, mesh)
    (first := loss_of(model, own)).backward()
    assert_close(first.detach(), expected.result.detach(), "the first loss", tolerance)
    assert_same_gradients(model, dense, tolerance)
    with measuring():
        # Compiling is not measured, and some models set an attribute in their first call.
        loss_of(model, own).backward()
        model.zero_grad()
        forward = measure(lambda: loss_of(model, own))
    backward = measure(forward.result.backward)
    assert_close(forward.result.detach(), expected.result.detach(), "loss", tolerance)
    assert_same_gradients(model, dense, tolerance)
    forward.result = None
    stored = sum(map(stored_bytes, model.parameters())) / sum(map(stored_bytes, dense.parameters()))
    work = (forward.work + backward.work) * (mesh.size() // peers(mesh))
    share = work / max(expected.work, 1)
    if expected.convolved > expected.work:  # a convolutional network, of whose work forward is a third
        share = (work + 3 * forward.convolved * (mesh.size() // peers(mesh))) / (expected.work + 3 * expected.convolved)
    return Step(forward, backward, share, stored)


def compare_training(mesh, dense, model, batches, make_optimizer=None, loss_of=loss_of):
    """Losses, gradients, gradient norms and weights, step after step."""
    make_optimizer = make_optimizer or (lambda parameters: torch.optim.AdamW(parameters, lr=1e-2, eps=1e-3))
    optimizers = [make_optimizer([p for p in each.parameters() if p.requires_grad]) for each in (dense, model)]
    for batch in batches:
        expected, actual = loss_of(dense, batch), loss_of(model, own_rows(batch, mesh))
        expected.backward()
        actual.backward()
        assert_close(actual.detach(), expected.detach(), "loss")
        assert_same_gradients(model, dense, 1e-4)
        norms = [torch.nn.utils.clip_grad_norm_(each.parameters(), 0.5) for each in (dense, model)]
        assert_close(norms[1], norms[0], "gradient norm")
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    state = tpcompile.full_state_dict(model)
    assert list(state) == list(dense.state_dict())
    for name, expected in dense.state_dict().items():
        assert_close(state[name], expected, name, 1e-4)


def rewritten_nodes(model):
    """Of the last call's graphs."""
    return [node for history in runtime_of(model).last_graphs for node in history.rewritten.nodes]


def masks_of(model):
    """Of each attention in the last call: "causal", "none", "formula" or "mask"."""

    def kind(node):
        if node.target is sparse_attention:
            return "formula"
        return "mask" if arg(node, "attn_mask") else "causal" if arg(node, "is_causal") else "none"

    attentions = aten.scaled_dot_product_attention.default, sparse_attention
    return [kind(node) for node in rewritten_nodes(model) if node.target in attentions]


def tokens_of(model):
    """What `explain` says of the last call's tokens."""
    return " ".join(history.tokens for history in runtime_of(model).last_graphs)


def skips_tokens(model):
    return any(history.tokens[:1].isdigit() for history in runtime_of(model).last_graphs)
