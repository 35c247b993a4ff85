"""The ladders of one program, for the sizes of batch that it has met.

Working one out takes a second or so. So another batch's serves if that was alike, or if everything fits by far. On a
GPU, the first run of each variant shows what it really saves and bounds what its backward needs, and the ladder is
corrected.
"""

import functools
import itertools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from tpcompile.compat.autograd import accumulates_all, after_backward
from tpcompile.compat.dispatch import tree_leaves, without_modes
from tpcompile.compat.sizes import Sizes
from tpcompile.distributed.job import memory_of_rank
from tpcompile.passes.ir import Setting
from tpcompile.passes.ir.facts import is_tensor, val
from tpcompile.passes.ir.graph import is_view
from tpcompile.passes.ir.resizing import resized
from tpcompile.passes.memory.choosing import USABLE, Choice, Ladder
from tpcompile.passes.memory.timeline import Held
from tpcompile.passes.pipeline import History
from tpcompile.passes.schedule.checkpoints import Mode

#: A ladder serves batches of these sizes, relative to its own.
_SMALLEST, _LARGEST = 0.97, 1.15
#: A batch's growth is rounded up to this, so that decisions are found again.
_STEP = 0.005
#: The variants that a GPU shows to save more or less than estimated, and how much more is allowed for until it has.
_WATCHED: tuple[Mode, ...] = (None, "selective")
_DOUBT = 1.15
#: What is added to a bound on a block's backward, since it also serves batches of other sizes.
_MARGIN = 1.03


class Ladders:
    def __init__(self, history: History, setting: Setting, kinds: Sequence[Any]) -> None:
        """`kinds` has a value for each block that may be recomputed, which is the same for equal blocks."""
        self.history, self.setting, self.kinds = history, setting, kinds
        made = (val(node) for node in history.last.nodes if is_tensor(node) and not is_view(node))
        #: A batch's size is the bytes of all the values that follow it.
        self.size_of = summed([x.numel() * x.itemsize for x in made if isinstance(x.numel(), torch.SymInt)])
        self.known: dict[int, Ladder] = {}
        #: The size of the ladder that has served the last batch, and that of the batch.
        self.in_use = 1, 1
        self.corrected: set[tuple[int, Any, Mode]] = set()
        self.seen: dict[tuple[Any, Mode], list[int]] = defaultdict(list)
        #: For each kind and mode, the share of the estimate that its backward needs at most, and where it was seen.
        self.shares: dict[tuple[Any, Mode], float] = {}
        self.bounded: set[tuple[int, Any, Mode]] = set()
        self._decided = functools.lru_cache(1024)(self._decide)

    def choose(self, hints: dict[Any, int], budget: float, share: float, held: Held) -> tuple[Choice, int]:
        """Return what `Ladder.choose` and `Ladder.needs` give for a batch with these sizes."""
        size = max(1, self.size_of(hints))
        self.seen.clear()  # a forward may have failed
        for known in sorted(self.known, key=lambda known: abs(math.log(size / known))):
            if _are_alike(known, size):
                self.in_use = known, size
                return self._decided(known, max(1, math.ceil(size / known / _STEP) * _STEP), budget, share, held)
        for known, ladder in self.known.items():  # nothing grows faster than attention's scores
            choice, needs = self._decided(known, math.ceil(size / known) ** 2, budget, share, held)
            if choice == ladder.fastest and needs <= budget:
                self.in_use = known, size
                return choice, needs
        sizes = Sizes(hints)
        graph = sizes.compile(lambda: resized(self.history.last, sizes))
        with without_modes():
            ladder = Ladder.of(graph, self.setting.compile_region is not None, self.setting.recompute)
        ladder.host_room = USABLE * memory_of_rank(torch.device("cpu")) * (self.setting.device.type != "cpu")
        for block, mode in itertools.product(range(ladder.blocks), _WATCHED * (self.setting.device.type == "cuda")):
            ladder.correct(block, mode, int(_DOUBT * ladder.of_block(block, mode).saved))
        self.known[size], self.in_use = ladder.unfolded(graph, self.history.rewritten), (size, size)
        return self._decided(size, 1, budget, share, held)

    def _decide(self, known: int, growth: float, budget: float, share: float, held: Held) -> tuple[Choice, int]:
        ladder = self.known[known].scaled(growth)
        for block, kind in enumerate(self.kinds):
            for mode in (mode for each, mode in self.shares if each is kind):
                ladder.lessen(block, mode, self.shares[kind, mode])
        return ladder.choose(budget, held, share), ladder.needs(held)

    def saved(self, choice: Choice) -> int:
        """Return about how many bytes the last batch has saved."""
        known, size = self.in_use
        return self.known[known].saved(choice) * size // known

    def watched(self, run: Callable[..., Any], kind: Any, mode: Mode) -> Callable[..., Any]:
        """Return a block's function that notes what the ladder has yet to learn of it."""
        if self.setting.device.type != "cuda" or not _are_alike(*self.in_use):
            return run
        return self._with_backward_watched(self._with_forward_watched(run, kind, mode), kind, mode)

    def _with_forward_watched(self, run: Callable[..., Any], kind: Any, mode: Mode) -> Callable[..., Any]:
        """Note what it leaves allocated. Its result counts in place of its input. A full block's is known exactly."""
        device = self.setting.device

        def watching(*args: Any) -> Any:
            before, results = torch.cuda.memory_allocated(device), run(*args)
            self.seen[kind, mode].append(torch.cuda.memory_allocated(device) - before)
            return results

        return run if mode not in _WATCHED or (self.in_use[0], kind, mode) in self.corrected else watching

    def _with_backward_watched(self, run: Callable[..., Any], kind: Any, mode: Mode) -> Callable[..., Any]:
        """Bound its backward by the allocator's peak. That may be an older one, since it is the user's to reset."""
        device, (known, size) = self.setting.device, self.in_use

        def bound(before: int) -> None:
            own = self.known[known].of_block(self.kinds.index(kind), mode)
            # The block after it may have let go of its gradients meanwhile, which it does not always.
            most = torch.cuda.max_memory_allocated(device) - before + own.sent_gradients + own.offloaded_gradients
            share = _MARGIN * most * known / size / max(1, own.recomputed + own.working)
            self.shares[kind, mode] = min(share, self.shares.get((kind, mode), 1))
            self.bounded.add((known, kind, mode))
            self._decided.cache_clear()

        @torch.compiler.disable
        def starting(grad: torch.Tensor) -> None:
            if accumulates_all():  # otherwise it may leave out weights' gradients, or stop here
                after_backward(functools.partial(bound, torch.cuda.memory_allocated(device) - grad.nbytes))

        def watching(*args: Any) -> Any:
            results = run(*args)
            made = [each for each in tree_leaves(results) if torch.is_tensor(each) and each.grad_fn is not None]
            if len(made) == 1:  # or a backward might pass through a part of the block alone
                made[0].register_hook(starting)
            return results

        return run if (known, kind, mode) in self.bounded else watching

    def learn(self) -> None:
        """Correct the ladder by the blocks that were watched. One of them may have allocated a library's workspace."""
        while self.seen:
            (known, size), ((kind, mode), sizes) = self.in_use, self.seen.popitem()
            for block in (at for at, each in enumerate(self.kinds) if each is kind):
                self.known[known].correct(block, mode, max(0, int(statistics.median_high(sizes) * known / size)))
            self.corrected.add((known, kind, mode))
            self._decided.cache_clear()


def _are_alike(known: int, size: int) -> bool:
    return _SMALLEST <= size / known <= _LARGEST


def summed(sizes: list[Any]) -> Callable[[dict[Any, int]], int]:
    """Return the sum of some sizes as a function of their symbols' values."""
    terms = Counter(size.node.expr if isinstance(size, torch.SymInt) else size for size in sizes)
    total = sympy.Add(*(count * term for term, count in terms.items()))

    @functools.lru_cache(1024)
    def evaluated(*hints: tuple[Any, int]) -> int:
        return int(total.xreplace({symbol: sympy.Integer(value) for symbol, value in hints}))

    return lambda hints: evaluated(*hints.items())
