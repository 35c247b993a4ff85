"""The host's choice of tokens, against a definition that writes every mask out."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tpcompile.ops.sparse_attention import visible
from tpcompile.passes.tokens.choosing import choose
from tpcompile.passes.tokens.reading import Read
from tpcompile.passes.tokens.survey import Findings, Head, Mask


def _visible(numbers, limits, clauses):
    return visible(torch.from_numpy(numbers.copy()), torch.from_numpy(limits.copy()), clauses).numpy()


@settings(max_examples=300)
@given(st.integers(0, 10**6), st.integers(1, 6), st.integers(2, 14), st.booleans(), st.sampled_from([1, 4]))
def test_tokens_are_the_distinct_live_places_and_see_what_those_saw(seed, rows, columns, is_causal, unit):
    rng, places = np.random.default_rng(seed), np.arange(rows * columns).reshape(rows, columns)
    ids, at = rng.choice(2, (rows, columns), p=[0.9, 0.1]), np.broadcast_to(np.arange(columns), (rows, columns))
    is_real = (at >= rng.choice(2, (rows, 1), p=[0.8, 0.2])) & (at < rng.integers(1, columns + 1, (rows, 1)))
    mask = Mask(np.stack([at * is_causal, 1 - is_real]), np.stack([at, 0 * at]), [1, 0, 2, 0])
    counts, labels = rng.random((rows, columns)) < 0.2, rng.integers(2, size=rows * columns)
    reads, head = [Read("op", "a loss", np.where(counts, places, -1))], [places.reshape(-1, 1)]
    heads = [Head(head, labels, counts.ravel(), True)]
    findings = Findings(np.zeros((rows, columns, 0), int), reads, [mask], False, heads, [ids[..., None]], None)
    tokens = choose(findings, unit, skips_padding=False, keeps_logits=False)

    sees = _visible(*mask[:3])
    live = counts | (sees & counts[..., None]).any(1)

    def name(row, column):
        end = column + 1 if is_causal or not np.triu(sees, 1).any() else columns
        return column, ids[row, :end].tobytes(), is_real[row, :end].tobytes()

    names = {(row, column): name(row, column) for row, column in zip(*live.nonzero(), strict=True)}
    count = len(set(names.values()))
    if not tokens.inputs:
        assert not count or 1.1 * count > rows * columns or rows * columns - count <= 2 * rows
        return
    picked, spread, numbers, limits, head_rows, head_labels, times, back = tokens.inputs
    assert str(tokens).startswith(f"{count} of") and len(picked) == tokens.sizes[0] * unit < count + 2 * unit + 1
    among_tokens = _visible(numbers, limits, [1, 0, 2, 0, 3, 0, 4, 0])[0]
    for (row, column), own in names.items():
        token = spread[places[row, column]]
        assert name(*divmod(picked[token], columns)) == own
        assert set(among_tokens[token].nonzero()[0]) == set(spread[places[row, sees[row, column]]])
    counted = counts.ravel()
    assert (head_rows[back][counted] == spread[counted]).all() and (head_labels[back][counted] == labels[counted]).all()
    assert (np.bincount(back[counted], minlength=len(times)) == times).all()
    assert (times > 0).sum() == len(set(zip(spread[counted], labels[counted], strict=True)))
