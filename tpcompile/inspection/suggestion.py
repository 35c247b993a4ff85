"""What `suggest` returns for each mesh."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Suggestion:
    #: The keywords of `init_mesh` and of `parallelize`.
    mesh: dict[str, int]
    options: dict[str, Any]
    #: Estimates: of a rank's tensors at their peak, and of the time for the whole global batch.
    peak_bytes: int
    step_seconds: float
    #: The micro-batches of each dp rank that make up that batch. With pp, one call takes the rows of them all.
    accumulation: int
    #: How many blocks the memory budget would make "selective", "full" or "tiles". "host" counts those of them whose
    #: input it would send there.
    blocks: dict[str, int]
    #: An estimate of the host's memory that each rank pins, for those inputs and for what is offloaded.
    host_bytes: int
    #: The global batch's tokens over `step_seconds`, or `None` if the inputs have no token ids.
    tokens_per_second: float | None
    #: The parts of `step_seconds`, on the average rank.
    work_seconds: float
    recompute_seconds: float
    waiting_seconds: float
    #: The parts of `waiting_seconds`, the longest first. A key is an axis, "experts" for their all-to-alls, "bubble"
    #: for a pipeline's idling, "launches" for the host's starting of kernels, or "offload".
    waits: dict[str, float]
    #: The `tpcompile run` command for a train.py with a trainer, and the Python that such a script must have. Both are
    #: `None` where it would not run as estimated.
    command: str | None = field(default=None, repr=False)
    script: str | None = field(default=None, repr=False)
    #: The command for a train.py with a loop of its own, and the Python with which that begins.
    torchrun: str = field(default="", repr=False)
    code: str = field(default="", repr=False)
    #: What else the user must know or do, in sentences.
    notes: list[str] = field(default_factory=list, repr=False)
