"""What `suggest` returns for each mesh."""

from dataclasses import dataclass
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

    @property
    def code(self) -> str:
        mesh, options = ([f"{key}={value!r}" for key, value in each.items()] for each in (self.mesh, self.options))
        parallelize = ", ".join(["model", "mesh", *options])
        return f"mesh = tpcompile.init_mesh({', '.join(mesh)})\nmodel = tpcompile.parallelize({parallelize})"
