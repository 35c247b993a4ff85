"""The order of a compiled region's kernels: each collective runs beside a matrix product, where the graph has one."""

from typing import Any

from tpcompile.compat.inductor import contains_collective, contains_wait, raise_collectives, sink_waits


def beside_products(nodes: list[Any]) -> list[Any]:
    """Reorder Inductor's scheduler nodes. It reads no timings, and keeps collectives in the graph's order.

    Each collective starts as early, and is waited for as late, as the graph's edges allow. Weight gradients then run
    beside the input gradient's all-reduce or reduce-scatter. That leaves none for the all-gather that follows under
    sequence parallelism, so a collective with no product takes the latest that an earlier one can spare.
    """
    order = sink_waits(raise_collectives(nodes))
    earlier: list[list[Any]] = []
    for wait in [node for node in order if contains_wait(node)]:
        start = max(at for at, node in enumerate(order) if contains_collective(node) and _precedes(node, wait))
        products = list(filter(_is_product, order[start : order.index(wait)]))
        for others in reversed(earlier) if not products else ():
            if len(others) > 1 and (postponed := _postponed(order, others[-1], wait)):
                order, products = postponed, [others.pop()]
                break
        earlier.append(products)
    return order


def _is_product(node: Any) -> bool:
    name = getattr(node.node, "python_kernel_name", None) or ""
    return name.endswith(
        (".mm", ".mm_dtype", ".addmm", ".addmm_.default", ".bmm", ".baddbmm", "._scaled_mm", "._scaled_addmm_.default")
    )


def _precedes(first: Any, second: Any) -> bool:
    return any(name in second.ancestors for name in first.get_operation_names())


def _postponed(order: list[Any], product: Any, wait: Any) -> list[Any] | None:
    """Move a product, and what reads it, to just before `wait`, unless a collective needs them sooner."""
    end, moved = order.index(wait), [product]
    # Ancestors date from before fusion. They miss the product where it feeds only another part of a fused kernel.
    for node in order[order.index(product) + 1 : end + 1]:
        if any(_precedes(each, node) for each in moved):
            moved.append(node)
    if any(contains_collective(node) or contains_wait(node) for node in moved):
        return None
    return [node for node in order[:end] if node not in moved] + moved + order[end:]
