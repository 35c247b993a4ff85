"""accelerate steps a prepared schedule once for each process. For a parallelized model that must be each data rank."""

import functools
import sys
from types import SimpleNamespace
from typing import Any

from tpcompile.compat.libraries import replaced
from tpcompile.distributed import context
from tpcompile.runtime.setup.planning import plan_among


def correct() -> None:
    """Mend accelerate's scheduler for good, if it has been imported. Other models' schedules step as before."""
    if module := sys.modules.get("accelerate.scheduler"):
        _correct(module)


def watch_loader(loader: Any, schedulers: list[Any]) -> None:
    """Take a prepared loader for the training's if it is read ahead: to its end, with no call of a model.

    One that feeds calls but no step is an evaluation's, and the training may have a sampler of its own.
    """
    stock_begin, stock_end, calls = loader.begin, loader.end, 0

    def begin() -> None:
        nonlocal calls
        calls = context.current.calls
        stock_begin()

    def end() -> None:
        for scheduler in schedulers if calls == context.current.calls else ():
            vars(scheduler).setdefault("has_prepared_loader", True)
        stock_end()

    loader.begin, loader.end = begin, end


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
