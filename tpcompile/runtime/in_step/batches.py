"""Peers work on one batch together. So they must get the same inputs, run the same ops, and take the same loss.

A model's first calls are compared wholly, on the host. Later ones are compared by a sample, with one tiny all-gather
for which the host does not wait.
"""

import functools
import hashlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from tpcompile.compat.dispatch import assert_async, tree_leaves, without_torch_function
from tpcompile.compat.libraries import remedy
from tpcompile.distributed import Axes, collectives
from tpcompile.distributed.hosts import Hosts
from tpcompile.ops import loss
from tpcompile.passes.ir.facts import facts, input_of, is_tensor, origin, shape
from tpcompile.runtime.in_step import fingerprints

_FIRST_CALLS = 2


class _Subject(NamedTuple):
    mistake: str
    advice: str
    #: Relative to a tensor's norm: for a whole comparison, and for a sample, whose alarm may come days into a run.
    tolerances: tuple[float, float]


_INPUTS = _Subject(
    "peers were given different batches",
    "They work on one batch together, so choose it by dp rank alone, as tpcompile.sampler and "
    "tpcompile.accelerate.Accelerator do, and seed random augmentation alike.",
    (1e-4, 1e-2),
)
# Gradients come from the user's own kernels, which need not repeat their rounding.
_LOSS = _Subject(
    "peers computed different losses from the model's results",
    "After the model they must use the same targets, weights and random numbers. Move that code into the model, or "
    "seed it alike.",
    (2e-2, 5e-2),
)
_TOKENS = _Subject(
    "peers have generated different tokens",
    "Give them the same options, and logits processors that do not follow the rank.",
    (0, 1),
)


class DifferentOpsError(ValueError):
    pass


class Steps:
    """The ops of a dense graph that lead to work on split values. Others, as for logging, may run on one rank alone."""

    def __init__(self, graph: Graph, axes: Axes) -> None:
        needed = _following_weights(graph) if axes.peers.size > axes.tp.size else set()
        for node in reversed(graph.nodes):
            is_split = any(map(_is_split_input, node.all_input_nodes)) or node.target is loss.cross_entropy_rows
            if node.op == "call_function" and (is_split or needed.intersection(node.users)):
                needed.add(node)
        self.ops = [_spelled(node) for node in sorted(needed)]
        self.places = [origin(node).source for node in sorted(needed)]
        self.digest = hashlib.sha256(repr(self.ops).encode()).hexdigest()


def _following_weights(graph: Graph) -> set[Node]:
    """Return the ops that cp or pp may split: those that read a weight, or several numbers made with one."""
    made = {node for node in graph.find_nodes(op="placeholder") if input_of(node).kind == "weight"}
    found = set()
    for node in graph.nodes:
        if node.op == "call_function" and (sources := made.intersection(node.all_input_nodes)):
            made.add(node)
            if not all(is_tensor(each) and not shape(each) for each in sources):
                found.add(node)
    return found


def _is_split_input(node: Node) -> bool:
    given = facts(node).input
    return given is not None and bool(given.split or (given.layout and given.layout.cut))


def _spelled(node: Node) -> str:
    """Return the op with its weights and its options. Sizes are left out, and so is the device."""
    weights = [given.name for each in node.all_input_nodes if (given := facts(each).input) and given.kind == "weight"]
    options = [
        repr(each) for each in tree_leaves((node.args, node.kwargs)) if isinstance(each, float | bool | torch.dtype)
    ]
    return f"{getattr(node.target, '__name__', node.target)}({', '.join(weights + options)})"


@dataclass
class BatchCheck:
    peers: Axes
    device: torch.device
    always: bool
    calls: int = 0
    #: How the call in progress is compared: wholly, by a sample, or, with `None`, not at all.
    is_whole: bool | None = None
    #: The graphs of the last call that was sampled. The next one compares them.
    ran: list[Steps] = field(default_factory=list)
    #: Whether one peer has been seen to read what the others do not.
    read_apart: bool = False

    @property
    def is_early(self) -> bool:
        return self.calls < _FIRST_CALLS

    def begin(self, inputs: Mapping[str, Any], flag: bool = False) -> Tensor | None:
        """Compare a call's inputs. If that is by a sample, return each peer's `flag`, on the device."""
        is_whole, ran, self.ran, flags = self.is_early or self.always, self.ran, [], None
        if self.peers:
            flags = _require_same(inputs, _INPUTS, self.peers, self.device, is_whole, ran, flag)
            self.is_whole = is_whole
        self.calls += 1
        return flags

    def before_graph(self, steps: Steps) -> None:
        if steps.ops and self.is_whole:
            _require_same_steps([steps], self.peers)
        elif steps.ops and self.is_whole is not None:
            self.ran.append(steps)

    def same_tokens(self, choice: Any, readers: int) -> bool:
        """Whether the peers have chosen the same tokens to compute. `readers` counts what reads a graph's places.

        A steady step makes no exchange for it. Each rank then waits for its parent's word, and raises if that differs.
        """
        if self.is_whole or self.read_apart:
            found = Hosts(self.peers, "tokens").distinct((choice, readers)).values()
            self.read_apart |= len(found) > 1
            return len({theirs for theirs, _ in found}) == 1
        skips = "chooses its own tokens to skip (to log on one peer alone, pass check_batches=True)"
        for axis in self.peers:
            collectives.announce(f"tokens:{choice}", axis, skips, follows=True)
        return True

    def end(self) -> None:
        if self.is_whole:  # it meets a peer that has one more graph to run
            _require_same_steps([], self.peers)

    def watch(self, results: Any) -> None:
        """Announce a backward from the call's results, and compare the gradients that they get, but for a loss's."""
        if self.is_whole is None:
            return
        for tensor in tree_leaves(results):
            if isinstance(tensor, Tensor) and tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(functools.partial(_announce_backward, self.peers))
        for name, tensor in fingerprints.leaves("output", results):
            if isinstance(tensor, Tensor) and tensor.grad_fn is not None and tensor.ndim:
                tensor.register_hook(functools.partial(_same_gradient, name, self.peers, self.device, self.is_whole))


@torch.compiler.disable
def _announce_backward(peers: Axes, grads: Any = None) -> None:
    for axis in peers:
        collectives.announce("backward", axis)


@torch.compiler.disable
def _same_gradient(name: str, peers: Axes, device: torch.device, is_whole: Any, grad: Tensor | None) -> None:
    _announce_backward(peers)
    _require_same({f"the gradient of {name}": grad}, _LOSS, peers, device, is_whole)


def require_same_targets(targets: Mapping[str, Any], peers: Axes, device: torch.device) -> None:
    """Compare the soft targets and class weights of a loss outside the model. The loss itself compares hard labels."""
    if peers:
        _require_same(targets, _LOSS, peers, device, is_whole=False)


def require_same_tokens(tokens: Any, peers: Axes, device: torch.device) -> None:
    """Compare what `generate` returns. Its steps are not compared."""
    if peers:
        _require_same({"the sequences": tokens}, _TOKENS, peers, device, is_whole=False)


def _require_same(
    values: Mapping[str, Any], subject: _Subject, peers: Axes, device: torch.device, is_whole: bool,
    ran: Sequence[Steps] = (), flag: bool = False,
) -> Tensor | None:  # fmt: skip
    """Raise on every peer unless all have these values. On an accelerator a sample fails by a device assert."""
    mistake = f"{peers.names} {subject.mistake}"
    with without_torch_function():
        if not is_whole:
            text = "".join(steps.digest for steps in ran)
            same, flags = fingerprints.samples_agree(values, text, peers, device, subject.tolerances[1], flag)
            if not same.is_cpu:
                also = ", or ran different ops in the last call" * bool(ran)
                assert_async(same, f"{mistake}{also}. Run with check_batches=True to learn more.")
                return flags
            if same:
                return flags
            _require_same_steps(ran, peers)
        difference = fingerprints.first_difference(values, peers, subject.tolerances[0])
    if difference or not is_whole:
        raise ValueError(f"{mistake}: {difference or 'some of their values differ'}. {subject.advice}{remedy()}")
    return None


def _require_same_steps(graphs: Sequence[Steps], peers: Axes) -> None:
    hosts = Hosts(peers, "ops")
    if len(hosts.distinct(" ".join(steps.digest for steps in graphs))) == 1:
        return
    own = [pair for steps in graphs for pair in (*zip(steps.ops, steps.places, strict=True), ("a graph's end", ""))]
    for row in itertools.zip_longest(*hosts.gather(own), fillvalue=("nothing more", "")):
        for rank in (rank for rank, (op, _) in enumerate(row) if op != row[0][0]):
            first, other = (op + f" at {place}" * bool(place) for op, place in (row[0], row[rank]))
            raise DifferentOpsError(
                f"{peers.names} peers run different ops: rank 0 has {first} where rank {rank} has {other}. They "
                "share one forward, so nothing in it may follow the rank, or the order of a set."
            )
