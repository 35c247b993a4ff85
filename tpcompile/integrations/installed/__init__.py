"""What `parallelize` itself installs, so that other libraries work with any parallelized model."""

from tpcompile.compat.muon import replace_step
from tpcompile.integrations.installed import methods, muon, schedules
from tpcompile.runtime.call.model import ModelRuntime


def install(runtime: ModelRuntime) -> None:
    """Give the model's modules their runtime, and mend the libraries that will meet its sharded weights."""
    runtime.install()
    for module in runtime.model.modules():
        if next(module.parameters(), None) is not None:
            methods.install(module, runtime.setting)
    replace_step(muon.step)
    runtime.before_first_calls = schedules.correct  # accelerate may not have been imported yet
