"""bitsandbytes' optimizer kernels on a rank's pieces. They take raw pointers, and scale state block by block."""

from typing import Any

from tpcompile.compat.dispatch import OpOverload, schema
from tpcompile.distributed import name_of
from tpcompile.tensors import pieces
from tpcompile.tensors.sharded import ShardedTensor
from tpcompile.tensors.wrapper import Args, Kwargs

OPS = ("bitsandbytes::optimizer_update_8bit_blockwise", "bitsandbytes::optimizer_update_32bit")
_BLOCK = 256


def update_pieces(op: OpOverload, args: Args, kwargs: Kwargs) -> bool:
    """Run the kernel on the pieces, if that gives the dense update, and return whether it does.

    Every rank keeps all the scales, which are 1/64 of the state, so that a checkpoint is the same on every mesh.
    """
    given: dict[str, Any] = dict(zip((each.name for each in schema(op).arguments), args, strict=False)) | kwargs
    held = {name: given[name] for name in ("g", "p", "state1", "state2") if given[name] is not None}
    if given.get("max_unorm") or any(type(each) is not ShardedTensor for each in held.values()):
        return False
    layout, *others = {each.shard.layout for each in held.values()}
    scales = {name: given[name] for name in ("absmax1", "absmax2") if given.get(name) is not None}
    blocks, peers = layout.in_blocks(_BLOCK), range(layout.axes.tp.size)
    is_whole = blocks and all(blocks.at(rank).piece_numel * _BLOCK == layout.at(rank).piece_numel for rank in peers)
    if others or (scales and not is_whole):
        return False
    own = {name: pieces.piece_of(each.view(blocks.shape), blocks) for name, each in scales.items() if blocks}
    if layout.is_here:  # a GPU refuses a kernel with no elements
        op(**given | own | {name: each.piece for name, each in held.items()})
    for name, piece in own.items():
        scales[name].copy_(pieces.dense_of(piece, name_of(blocks), "").view(-1))
    for each in held.values():
        each.shard.writes += 1
    return True
