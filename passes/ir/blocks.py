"""A model's blocks, such as its transformer layers, found from the modules that the nodes ran in."""

import re
from collections import Counter, defaultdict

from torch.fx import Node

from tpcompile.passes.ir.facts import ModuleCall, origin

Path = tuple[ModuleCall, ...]


def block_of(node: Node, blocks: dict[Path, bool]) -> Path | None:
    modules = origin(node).modules
    return next((modules[:end] for end in range(1, len(modules) + 1) if modules[:end] in blocks), None)


def find_blocks(nodes: list[Node]) -> dict[Path, bool]:
    """Return the calls that are in a list or have a sibling of their class, unless they hold such a run themselves.

    Each maps to whether it has submodules.
    """
    children: dict[Path, dict[Path, None]] = defaultdict(dict)
    for modules in {origin(node).modules: None for node in nodes}:
        for end in range(len(modules)):
            children[modules[:end]][modules[: end + 1]] = None

    def is_listed(call: Path) -> bool:
        return re.search(r"(^|\W)\d+\W*$", call[-1].path) is not None

    def of_one_class(calls: list[Path]) -> list[Path]:
        counts = Counter(call[-1].cls for call in calls)
        return [call for call in calls if counts[call[-1].cls] > 1 and call in children]

    def holds_run(call: Path) -> bool:
        inner = list(children.get(call, ()))
        return bool(of_one_class([each for each in inner if is_listed(each)])) or any(map(holds_run, inner))

    def holds_list(call: Path) -> bool:
        return any((is_listed(each) and each in children) or holds_list(each) for each in children.get(call, ()))

    blocks = {}
    for calls in map(list, children.values()):
        repeated = of_one_class(calls)
        for call in calls:
            if not holds_run(call) if is_listed(call) else call in repeated and not holds_list(call):
                blocks[call] = call in children
    return blocks
