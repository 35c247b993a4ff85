"""accelerate steps a prepared schedule once for each process. For a parallelized model that must be each data rank."""

import functools
import sys
from types import SimpleNamespace
from typing import Any

from tpcompile.compat.libraries import replaced
from tpcompile.runtime.planning import plan_among


def correct() -> None:
    """Mend accelerate's scheduler for good, if it has been imported. Other models' schedules step as before."""
    if module := sys.modules.get("accelerate.scheduler"):
        _correct(module)


def note_loader(scheduler: Any) -> None:
    """Note that a prepared loader has begun. Before the first step it is the training's, which may be read ahead."""
    vars(scheduler).setdefault("has_prepared_loader", True)


@functools.cache
def _correct(module: Any) -> None:
    stock = module.AcceleratedScheduler.step

    @functools.wraps(stock)
    def step(self: Any, *args: Any, **kwargs: Any) -> None:
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        if (plan := plan_among(each for group in groups for each in group["params"])) is None:
            return stock(self, *args, **kwargs)
        # Only a prepared loader is shorter than the one that the schedule was made for.
        self.has_prepared_loader = getattr(self, "has_prepared_loader", False) or self.gradient_state.in_dataloader
        count = plan.setting.axes.data.size if self.has_prepared_loader else 1
        with replaced(module, AcceleratorState=lambda: SimpleNamespace(num_processes=count)):
            stock(self, *args, **kwargs)

    module.AcceleratedScheduler.step = step
