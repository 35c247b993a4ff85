"""Have Dynamo trace each kind of block once, and leave a `call_block` node for every other block of that kind.

`tracing` records a kind while Dynamo traces its first block, and `reusing` decides whether a later block is of that
kind. A block's own state is judged by Dynamo's guards, in `guards`. What else it has read is noted by `observing`.
"""
