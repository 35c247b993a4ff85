"""Computing each distinct token once.

A batch is a grid of *places*, rows by columns. A place is *dead* if no result reads it and no live query sees it. Two
places of one column are *equal* if all that flows into them is. The *tokens* are the distinct live places.

`labelling` finds the ops that can run on the tokens alone. `survey` builds a small program on the batch's integers,
from whose results `choosing` picks a batch's tokens on the host. `compact` rewrites the graph to run on those.
"""
