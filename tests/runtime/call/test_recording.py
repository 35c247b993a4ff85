"""What a recording reads and returns. The CPU has no CUDA graphs, so a stand-in repeats the recorded call."""

import contextlib
from unittest import mock

import pytest
import torch
import zoo
from parity import BOTH, assert_close, own_rows, pair

from tpcompile.compat import generation
from tpcompile.runtime.call import recording


class _Graph:
    """As a real one, it sees only the tensors that were there when it was recorded, and writes to the same results."""

    replays = 0

    def replay(self):
        _Graph.replays += 1
        if self.is_fresh:  # recording has run the step, which a GPU would not have
            self.is_fresh = False
            return
        for old, new in zip(self.results, self.run(*self.values), strict=True):
            getattr(old, "local", old).copy_(getattr(new, "local", new))


@contextlib.contextmanager
def _on_the_cpu():
    record = recording.Recording._record

    def recorded(self, values):
        run, self.run = self.run, lambda *given: note(run, *given)

        def note(run, *given):
            for at in self.moving:
                given[at].copy_(values[at])
            vars(self.graph).update(run=run, values=given, results=run(*given), is_fresh=True)
            return self.graph.results

        try:
            return record(self, values)
        finally:
            self.run = run

    nothing = mock.Mock(side_effect=lambda *args, **kwargs: contextlib.nullcontext([]))
    with (
        mock.patch.object(generation, "would_use_cuda_graphs", lambda *args: True),
        mock.patch.multiple(torch.cuda, CUDAGraph=_Graph, graph=nothing),
        mock.patch.multiple(recording, _stream=nothing, _noting_waits=nothing),
        mock.patch.multiple(recording.Recording, _on_own_stream=nothing, _record=recorded),
    ):
        yield


def _replayed(mesh, name, cache):
    dense, model = (each.eval() for each in pair(lambda: zoo.build(name), mesh))
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False, "cache_implementation": cache}
    options |= dict.fromkeys(["return_dict_in_generate", "output_logits", "output_hidden_states"], True)
    _Graph.replays = 0
    for seed in range(2):
        ids = own_rows(zoo.batch(seed=seed, tokens=4), mesh)["input_ids"]
        theirs = dense.generate(ids, **options)
        with _on_the_cpu():
            ours = model.generate(ids, **options)
        assert_close(torch.stack(ours.logits), torch.stack(theirs.logits))
        for own, other in zip(ours.hidden_states, theirs.hidden_states, strict=True):
            assert_close(own[-1], other[-1])
    return _Graph.replays


@pytest.mark.parametrize(
    ("name", "cache", "replays"),
    [("llama", "static", 10), pytest.param("mistral", "static", 0, marks=pytest.mark.wide), ("llama", "dynamic", 0)],
)
def test_only_steps_that_repeat_are_replayed_and_their_results_last(ranks, name, cache, replays):
    assert ranks.run(_replayed, BOTH, name, cache) == [replays] * 4
