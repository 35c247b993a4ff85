"""Running a graph on the tokens of each batch: reading its integers, choosing a program, and completing its logits."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph

from tpcompile.capture.unfolding import DoesNotRepeat
from tpcompile.compat import dynamo
from tpcompile.compat.checkpoints import in_checkpoint, in_reentrant_checkpoint
from tpcompile.compat.dispatch import without_torch_function
from tpcompile.compat.sizes import Sizes
from tpcompile.distributed import Axes, context
from tpcompile.distributed.hosts import Hosts
from tpcompile.passes.ir import remove_dead
from tpcompile.passes.ir.emitter import subgraph
from tpcompile.passes.ir.graph import args_of, is_random
from tpcompile.passes.ir.resizing import resized
from tpcompile.passes.prepare.fuse_head import fuse_head
from tpcompile.passes.tokens import host
from tpcompile.passes.tokens.choosing import Tokens, choose
from tpcompile.passes.tokens.compact import unit_of
from tpcompile.passes.tokens.labelling import CannotSkip, grid_of
from tpcompile.passes.tokens.survey import survey
from tpcompile.runtime.call.prepared import Prepared
from tpcompile.runtime.call.program import Program
from tpcompile.runtime.call.versions import Versions
from tpcompile.runtime.call.whole_logits import Completion
from tpcompile.tensors import transfers
from tpcompile.tensors.deferred import defer

#: After this many batches in a row with nothing to skip, the host looks only at some. A GPU's host must wait to look,
#: so it gives up sooner if it has never found anything.
_PATIENCE, _FIRST_PATIENCE = 8, 2
#: It then looks after 4, 8 and 16 such batches, and at every 16th from there on.
_PERIOD = 16
#: Once the logits of this many calls in a row were read, their padding is computed with the rest.
_READS = 3


@contextlib.contextmanager
def skip_padding() -> Iterator[None]:
    """Let models skip the places that their attention mask hides, also where they return something for them.

    Such results are then finite, and otherwise unspecified. Use it around a call whose loss is outside the model, and
    masks them. Labels that count inside the model still count.
    """
    with context.changed("skips_padding", True):
        yield


@dataclass
class Habits:
    """What the last calls of a graph were like. Peers must choose alike, so this outlives a rank's recompiles."""

    #: The calls since the last that had anything to skip.
    idle: int = 0
    has_skipped: bool = False
    #: Whether an earlier batch had anything to skip. Its integers are on their way to the host.
    pending: Callable[[], bool] | None = None
    #: How many calls in a row have had their logits read, and whether the last one has.
    reads: int = 0
    was_read: bool = False

    def note_read(self) -> None:
        self.was_read = True


class Skipping:
    """What Dynamo runs in place of a graph that may skip tokens, or whose data ranks may."""

    def __init__(
        self,
        prepared: Prepared,
        symbols: dict[Any, int],
        habits: Callable[[], Habits],
        ends_in_break: bool,
        peers: Axes,
    ) -> None:
        """`symbols` has the place in the call of the input that gives each. `peers` must choose the same tokens."""
        self.prepared, self.symbols, self.habits, self.ends_in_break = prepared, symbols, habits, ends_in_break
        self.peers = peers
        self.is_random = any(map(is_random, prepared.graph.nodes))
        self.dense = Versions("rewriting the model for whole batches", lambda graph, _: self.prepared.program(graph))
        self.compact = Versions("rewriting the model to skip tokens", self._on_tokens)
        self.logits = Versions("rewriting the model for whole logits", self._for_logits)
        self.findings: host.HostProgram | None = None
        self.why_not = ""

    def start(self, values: Sequence[Any]) -> Callable[..., Any]:
        """Survey the graph, inside Dynamo. If the batch runs as it is, compile it there, under Dynamo's guards."""
        values = [value.node.hint if isinstance(value, torch.SymInt) else value for value in values]
        self.survey(self._hints(values))
        if self.findings and self._start_looking(values, False, is_compiling=True)().inputs:
            return self
        with dynamo.fake_mode(), dynamo.running_passes():
            program = self.prepared.program(subgraph({}, self.prepared.graph.nodes))
        program.history.tokens = self.why_not
        self.dense.made.append((None, program))
        return self if self.findings or (self.prepared.setting.axes.data and program.defers_logits) else program

    def _hints(self, values: Sequence[Any]) -> dict[Any, int]:
        return {symbol: values[at] for symbol, at in self.symbols.items()}

    def survey(self, hints: dict[Any, int]) -> None:
        prepared, sizes = self.prepared, Sizes(hints)

        def find() -> host.HostProgram:
            graph = fuse_head(resized(prepared.graph, sizes), prepared.setting)
            return host.extract(graph, survey(graph).findings)

        try:
            grid_of(prepared.graph)  # it is quick, and a copy is not
            self.findings = sizes.compile(find)
        except CannotSkip as reason:
            self.findings, self.why_not = None, f"All are computed, because {reason}."
        else:
            if prepared.repeated.intersection(self.findings.inputs):  # each block has integers of its own
                self._unfold(hints)

    def _unfold(self, hints: dict[Any, int]) -> None:
        self.prepared = self.prepared.unfolded()
        self.compact.made.clear()
        self.survey(hints)

    def _on_tokens(self, graph: Graph, sizes: tuple[Any, ...]) -> Program:
        return self.prepared.program(graph, token_sizes=sizes)

    def _for_logits(self, graph: Graph, sizes: tuple[Any, ...]) -> Program:
        """Make the program whose only results are the logits that are otherwise deferred."""
        fused = fuse_head(subgraph({}, graph.nodes), self.prepared.setting)
        results = zip(args_of(graph.output_node())[0], args_of(fused.output_node())[0], strict=True)
        graph.output_node().args = (tuple(own if getattr(x, "target", None) is defer else None for own, x in results),)
        # It runs when the logits are read, where no budget chooses. So under one it holds as little as it can.
        thrift = {"memory_budget": None, "recompute": "full"} if self.prepared.setting.memory_budget else {}
        return self.prepared.program(remove_dead(graph), compile_region=None, results_stay_split=True, **thrift)

    def _start_looking(
        self, values: Sequence[Any], keeps_logits: bool, is_compiling: bool = False
    ) -> Callable[[], Tokens]:
        """Start the batch's integers on their way to the host. Return what waits for them and chooses the tokens."""
        findings, unit, now = self.findings, unit_of(self.prepared.setting), context.current
        assert findings is not None
        skips_padding = now.skips_padding and not in_checkpoint()  # which may run again outside that block
        # Dynamo's own frames hide the caller's while it compiles, and the first real call looks again.
        is_inner = skips_padding and not is_compiling and not dynamo.runs_outermost_frame()
        is_whole = not (self.ends_in_break or now.is_watched or is_inner)
        with without_torch_function():
            arrived = transfers.start_to_host([values[self.prepared.inputs[at]] for at in findings.inputs])

        def tokens() -> Tokens:
            with without_torch_function():
                batch = findings.run(arrived())
                found = choose(batch, unit, skips_padding, keeps_logits, is_whole)
            return found if is_compiling or not self.peers else self._agreed(found, len(batch.reads))

        return tokens

    def _agreed(self, tokens: Tokens, readers: int) -> Tokens:
        """One peer alone may read more places than the others, as to log them. Their collectives would then differ."""
        choice, call = tuple(zlib.crc32(each.tobytes()) for each in tokens.inputs), context.current.call
        if call.same_tokens(choice, readers) if call else len(Hosts(self.peers, "tokens").distinct(choice)) == 1:
            return tokens
        return _all("All are computed, because one peer reads places that the others do not.")

    def _tokens(self, values: Sequence[Any], habits: Habits) -> Tokens:
        """Look for the batch's tokens, unless the last batches have shown that it is not worth it."""
        if self.findings is None:
            return _all(self.why_not)
        if self.prepared.setting.eager_draws or in_reentrant_checkpoint():  # its two runs are different graphs
            return _all("All are computed, because the call is inside a reentrant checkpoint.")
        habits.reads, habits.was_read = (habits.reads + 1) * habits.was_read, False
        pending, habits.pending = habits.pending, None
        idle = 0 if pending and pending() else habits.idle
        habits.idle = idle + 1
        is_free = self.prepared.setting.device.type == "cpu"
        is_patient = idle < (_PATIENCE if is_free or habits.has_skipped else _FIRST_PATIENCE)
        if is_patient or idle in (4, 8) or idle % _PERIOD == 0:
            tokens = self._start_looking(values, habits.reads >= _READS)
            if not (is_patient or is_free):
                habits.pending = lambda: bool(tokens().inputs)
            elif (found := tokens()).inputs:
                habits.idle, habits.has_skipped = 0, True
                return found
            else:
                # Logits that are no longer read must not have to wait for the next look.
                habits.idle *= habits.reads < _READS
                return found
        return _all(f"All are computed, because the last {idle} batches had nothing to skip.")

    def __call__(self, *values: Any) -> Any:
        program, further, complete = self.chosen(values)
        return program(*values, further=further, complete=complete)

    def chosen(self, values: Sequence[Any], may_skip: bool = True) -> tuple[Program, tuple[Any, ...], Completion]:
        """Return the program for a batch, its further inputs, and what completes its logits."""
        # Dropout's masks depend on the program, and a checkpoint must repeat it. There the batch alone must decide.
        habits = Habits() if self.is_random or in_checkpoint() else self.habits()
        hints, setting = self._hints(values), self.prepared.setting
        tokens = self._tokens(values, habits) if may_skip else _all("")
        try:
            program = self._program(tokens, hints)
        except DoesNotRepeat:
            self._unfold(hints)
            if tokens.inputs:
                tokens = self._start_looking(values, habits.reads >= _READS)() if self.findings else _all(self.why_not)
            program = self._program(tokens, hints)
        program.history.tokens = str(tokens)
        if call := context.current.call:
            call.skipped = max(call.skipped, tokens.skipped)
        indices = [transfers.to_device(torch.from_numpy(each), setting.device) for each in tokens.inputs]
        again = functools.partial(self._whole_logits, hints)
        complete = Completion(setting, values, tokens.computed, again, habits.note_read, self.is_random)
        return program, (*tokens.sizes, *indices), complete

    def _program(self, tokens: Tokens, hints: dict[Any, int]) -> Program:
        return (self.compact if tokens.inputs else self.dense).fitting(self.prepared.graph, hints, tokens.sizes)

    def _whole_logits(self, hints: dict[Any, int]) -> Program:
        with torch.inference_mode(False):  # a read may come from below autograd, and the passes must see gradients
            try:
                return self.logits.fitting(self.prepared.graph, hints)
            except DoesNotRepeat:
                self._unfold(hints)
                return self.logits.fitting(self.prepared.graph, hints)


def _all(why: str) -> Tokens:
    return Tokens([why])
