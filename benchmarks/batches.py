"""The batches of the race, as a data loader would give them: on the host, with a label for each place."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

Batch = dict[str, Tensor]
IGNORED = -100
#: The lengths of eight padded rows of 512 places. Longer rows scale them, and more rows repeat them.
_LENGTHS = {"chat": [512, 131, 274, 88, 196, 442, 157, 230], "groups": [512, 416, 470, 389, 498, 441, 402, 455]}
_GROUP_PROMPT = 320
#: Where the eight documents of a packed row of 2,048 tokens end.
_BORDERS = [0, 300, 440, 860, 1116, 1206, 1536, 1736, 2048]


def drawn(kind: str, rows: int, tokens: int, words: int) -> Batch:
    """Return random words in one of four arrangements.

    - `full`: every place counts.
    - `packed`: a row is eight documents, and the second half of each counts.
    - `chat`: rows are padded on the right, so that half of the places are real. The second half of each row counts.
    - `groups`: eight rows go on from one prompt, as the completions of GRPO do. The completions count.
    """
    ids, places = torch.randint(words, (rows, tokens), generator=torch.Generator().manual_seed(0)), torch.arange(tokens)
    if kind == "full":
        return {"input_ids": ids, "labels": ids}
    if kind == "packed":
        lengths = (torch.tensor(_BORDERS) * tokens // _BORDERS[-1]).diff()
        places = torch.cat([torch.arange(length) for length in lengths]).repeat(rows, 1)
        is_prompt = places < lengths.repeat_interleave(lengths) // 2
        return {"input_ids": ids, "position_ids": places, "labels": ids.masked_fill(is_prompt, IGNORED)}
    lengths = torch.tensor(_LENGTHS[kind])[torch.arange(rows) % 8, None] * tokens // 512
    is_real, is_prompt = places < lengths, places < (lengths // 2 if kind == "chat" else _GROUP_PROMPT * tokens // 512)
    if kind == "groups":
        ids = ids[torch.arange(rows) // 8 * 8].where(is_prompt, ids)
    labels = ids.masked_fill(is_prompt | ~is_real, IGNORED)
    return {"input_ids": ids * is_real, "attention_mask": is_real.long(), "labels": labels}


def repacked(batch: Batch, data_ranks: int) -> Batch:
    """Join padded rows end to end, into about as few rows of that width as hold them, and equally many for each rank.

    Each goes into the row that is then the shortest, the longest first. The loss is that of the padded batch.
    """
    lengths, width = batch["attention_mask"].sum(1).tolist(), batch["input_ids"].shape[1]
    rows: list[list[int]] = [[] for _ in range(-(-sum(lengths) // (width * data_ranks)) * data_ranks)]
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        min(rows, key=lambda row: sum(lengths[other] for other in row)).append(index)

    def joined(values: Tensor, padding: int) -> Tensor:
        packed = [torch.cat([values[index, : lengths[index]] for index in row]) for row in rows]
        return pad_sequence(packed, batch_first=True, padding_value=padding)

    places = torch.arange(width).expand_as(batch["input_ids"])
    labels = batch["labels"].masked_fill(places == 0, IGNORED)  # no document predicts the next one's first token
    return {
        "input_ids": joined(batch["input_ids"], 0),
        "position_ids": joined(places, 0),
        "labels": joined(labels, IGNORED),
    }


def counted(batch: Batch) -> int:
    """Return how many labels the loss reads. Nothing predicts a row's first."""
    return int((batch["labels"][:, 1:] != IGNORED).sum())


def visible(batch: Batch) -> Tensor:
    """Return which keys each query sees, as `[rows, queries, keys]`."""
    places = torch.arange(batch["input_ids"].shape[1]).expand_as(batch["input_ids"])
    starts = places - batch.get("position_ids", places)
    is_real = batch.get("attention_mask", torch.ones_like(places)).bool()
    return (starts[:, :, None] <= places[:, None]) & (places[:, None] <= places[:, :, None]) & is_real[:, None]
