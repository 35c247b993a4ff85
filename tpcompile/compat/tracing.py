"""The frame that Dynamo is tracing, and the nodes of its graph."""

from typing import Any, NoReturn

import torch._dynamo
from torch.fx import Node


def restart() -> NoReturn:
    """Have Dynamo trace the frame again, because its inputs have changed. No other restart passes through a backend."""
    raise torch._dynamo.exc.TensorifyScalarRestartAnalysis


def example_value(node: Node) -> Any:
    """Return the fake value that Dynamo has recorded for a node of its graph, if any."""
    return node.meta.get("example_value")


def place_of(node: Node) -> tuple[dict[str, tuple[str, type]], str]:
    """Return the path and class of each module call around a node of Dynamo's graph, and its stack trace."""
    return node.meta.get("nn_module_stack") or {}, node.meta.get("stack_trace") or ""


def checks_a_size(node: Node) -> bool:
    return node.target is torch.ops.aten._assert_scalar.default


def put_at(node: Node, other: Node) -> Node:
    """Give a new node the other one's place in the model."""
    node.meta.update({key: other.meta[key] for key in ("nn_module_stack", "stack_trace") if key in other.meta})
    return node
