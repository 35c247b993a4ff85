"""Which stage of a pipeline stores each weight.

The model is a row of *layers*: its blocks, and the modules between them, such as the table and the head. The row is cut
into runs of about equal cost, which go to the stages in turn. With two runs for each stage the pipeline is interleaved,
which halves its bubble.
"""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Mapping

import numpy as np
from torch import nn
from torch.fx import Graph

from tpcompile.compat.modules import repeated_blocks
from tpcompile.passes.ir.blocks import block_of, find_blocks
from tpcompile.passes.ir.facts import input_of, origin, val
from tpcompile.passes.ir.graph import is_weight, weight_only
from tpcompile.passes.ir.setting import MICRO_BATCHES
from tpcompile.passes.rules.table import is_product

#: A layer's cost is its share of the work, and this much of its share of the memory.
_MEMORY_COUNTS = 0.2


def by_module(model: nn.Module, ranks: int, fixed: Mapping[str, int] | None = None) -> dict[str, int]:
    """Return each weight's stage, from the order and the sizes of the model's parameters alone."""
    if ranks == 1:
        return {}
    blocks = [path for kind in repeated_blocks(model) for path in kind]
    layers: dict[str, Hashable] = {}
    sizes: Counter[Hashable] = Counter()
    for name, parameter in model.named_parameters():
        layers[name] = next((path for path in blocks if name.startswith(f"{path}.")), name.rpartition(".")[0])
        sizes[layers[name]] += parameter.numel()
    return _assigned(layers, dict(sizes), ranks, fixed or {})


def by_use(graph: Graph, ranks: int, fixed: Mapping[str, int] | None = None) -> dict[str, int]:
    """Return the stage of each weight that a graph of the whole model reads. A shared one goes with its first use."""
    nodes = [node for node in graph.nodes if node.op == "call_function"]
    blocks, made_of_weights = find_blocks(nodes), weight_only(graph)
    sources = {node: {node} for node in graph.find_nodes(op="placeholder") if is_weight(node)}
    layers: dict[str, Hashable] = {}
    work, memory = Counter[Hashable](), Counter[Hashable]()
    for node in nodes:
        weights = sorted(set().union(*(sources.get(each, ()) for each in node.all_input_nodes)))
        if node in made_of_weights:
            sources[node] = set(weights)
        layer: Hashable = block_of(node, blocks) or origin(node).modules
        for weight in weights:
            value, name = val(weight), input_of(weight).name
            # A weight that trains has a third product, a gradient and two moments. A byte holds two codes of 4 bits.
            work[layer] += is_product(node) * value.numel() * (2 + value.requires_grad) * (1 + (value.itemsize == 1))
            memory[layer] += (name not in layers) * value.numel() * value.itemsize * (1 + 3 * value.requires_grad)
            layers.setdefault(name, layer)
    # A layer with no weight of its own, such as a tied head, runs where the one before it does.
    costs: dict[Hashable, float] = {}
    for layer in work:
        cost = work[layer] / (work.total() or 1) + _MEMORY_COUNTS * memory[layer] / (memory.total() or 1)
        owner = layer if layer in layers.values() else next(reversed(costs))
        costs[owner] = costs.get(owner, 0) + cost
    return _assigned(layers, costs, ranks, fixed or {})


def _assigned(
    layers: Mapping[str, Hashable], costs: Mapping[Hashable, float], ranks: int, fixed: Mapping[str, int]
) -> dict[str, int]:
    """A layer with a weight whose stage is `fixed` stays there, so that adapters that are added later join it."""
    if len(costs) < ranks:
        raise ValueError(
            f"pp={ranks} needs a layer with weights of its own for each stage, but the model has {len(costs)}. Use a "
            "smaller pp, or split the model over tp or dp."
        )
    row = np.array(list(costs.values()), dtype=float)

    def step_time(runs: np.ndarray) -> float:
        bubble = (ranks - 1) * np.bincount(runs, row).max()
        return float(MICRO_BATCHES * ranks * np.bincount(runs % ranks, row).max() + bubble)

    best = min((_runs(row, count) for count in (ranks, 2 * ranks) if count <= len(row)), key=step_time)
    stages = dict(zip(costs, (best % ranks).tolist(), strict=True))
    stages |= {layers[name]: stage for name, stage in fixed.items() if name in layers}
    return {name: stages[layer] for name, layer in layers.items()}


def _runs(costs: np.ndarray, count: int) -> np.ndarray:
    """Return the number of each layer's run, for the `count` runs whose squared costs have the least sum."""
    edges = np.concatenate([[0], costs.cumsum()])
    squares = np.where(np.tri(len(edges), dtype=bool), math.inf, (edges - edges[:, None]) ** 2)
    least, starts = squares[0], []
    for _ in range(count - 1):
        totals = least[:, None] + squares
        least = totals.min(0)
        starts.append(totals.argmin(0))
    stops = list(itertools.accumulate(reversed(starts), lambda stop, start: start[stop], initial=len(costs)))
    return np.searchsorted(stops[::-1], np.arange(len(costs)), side="right")
