"""A pipeline against the dense model, on real ranks."""

import pytest
import zoo
from parity import (
    PP2,
    PP3,
    PP_CP,
    PP_DP,
    PP_REPLICAS,
    PP_TP,
    compare_step,
    mesh_id,
    pair,
)
from ranks import wide_rows

from tpcompile.runtime.call.model import runtime_of


def micro_batches(model):
    return max(history.micro_batches for history in runtime_of(model).last_graphs)


def _step(mesh, name, options):
    dense, model = pair(lambda: zoo.build(name, layers=4).eval(), mesh, **options)
    step = compare_step(mesh, dense, model, zoo.batch(name))
    return step.work_share, step.bytes_share, micro_batches(model)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("llama", PP2), ("llama-tied", PP3), ("llama", PP_TP), ("llama-tied", PP_DP), ("t5", PP2), ("mixtral", PP2),
        *wide_rows(("llama", PP_CP), ("llama", PP_REPLICAS), ("t5", PP_TP), ("mixtral", PP_TP)),
        *wide_rows(*((name, PP2) for name in ("gpt2", "gemma2", "bert", "vit", "whisper", "bloom", "opt", "qwen2-moe"))),
    ],
    ids=mesh_id,
)  # fmt: skip
def test_a_step_equals_dense_and_each_stage_does_its_share(ranks, name, shape):
    work, stored, counts = zip(*ranks.run(_step, shape, name, {}), strict=True)
    peers, rows = shape[0] * shape[3] * shape[4], 4 // (shape[1] * shape[2])
    assert set(counts) == {rows}
    assert max(work) < 1.45 / peers and max(stored) < 1.5 * shape[1] / len(stored)
