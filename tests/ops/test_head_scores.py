"""`head_scores` against the formulas on whole logits."""

import parity
import pytest
import torch
from parity import ONE, TP3, mesh_id
from ranks import BACKEND
from torch import nn

from tpcompile.compat.trl_head import _Scores
from tpcompile.ops.head_scores import STATISTICS

CLASSES, WIDTH, ROWS = 37, 8, 10
NAMES = "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"


class Scored(nn.Module):
    def __init__(self, cap, bias):
        super().__init__()
        self.inner, self.head, self.cap = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES, bias), cap

    def forward(self, x, targets, by_formula=False):
        hidden = 4 * self.inner(x).tanh()
        if not by_formula:
            return _Scores.apply(hidden, self.head.weight, self.head.bias, targets, 0.7, 4, self.cap, 1.5, NAMES)[:5]
        logits = 1.5 * self.head(hidden)
        logits = (logits if self.cap is None else self.cap * (logits / self.cap).tanh()) / 0.7
        logs = logits.log_softmax(-1)
        scores = logs[range(len(x)), targets], -(logs.exp() * logs).sum(-1), (2 * logs).logsumexp(-1), logits.mean(-1)
        return *scores, logits.argmax(-1) == targets


def _scores(mesh, cap, bias):
    """Returns its all-gathers on gloo."""
    dense, model = parity.pair(lambda: Scored(cap, bias), mesh, backend=BACKEND)
    generator = torch.Generator().manual_seed(0)
    x, weights = torch.randn(ROWS, WIDTH, generator=generator), torch.randn(2, ROWS, generator=generator)
    targets = torch.randint(CLASSES, (ROWS,), generator=generator)
    x, weights, targets = parity.on_device((x, weights, targets), mesh)
    targets[:3] = dense.head(4 * dense.inner(x).tanh()).argmax(-1)[:3]
    expected, *_ = dense(x, targets, True), model(x, targets), model(x, targets)
    step = parity.measure(lambda: model(x, targets))
    for ours, theirs in zip(step.result[:4], expected, strict=False):
        parity.assert_close(ours.detach(), theirs.detach())
    assert torch.equal(step.result[4], expected[4]) and expected[4].any()
    for scores in (step.result, expected):
        (torch.stack(scores[:2]) * weights).sum().backward()
    parity.assert_same_gradients(model, dense)
    assert model.head.weight.piece.numel() < 1.1 * CLASSES * WIDTH / mesh.size()
    return step.sized(STATISTICS * ROWS, "all_gather")


CASES = pytest.mark.parametrize(
    ("shape", "cap", "bias"), [(TP3, None, True), (TP3, 2.0, False), (ONE, 2.0, True)], ids=mesh_id
)


@CASES
def test_scores_and_their_gradients_equal_the_formulas(ranks, shape, cap, bias):
    assert set(ranks.run(_scores, shape, cap, bias)) == {shape != ONE}


@CASES
@pytest.mark.gpu
@pytest.mark.wide
def test_so_do_those_of_the_devices_kernels(device_ranks, shape, cap, bias):
    device_ranks.run(_scores, shape, cap, bias)
