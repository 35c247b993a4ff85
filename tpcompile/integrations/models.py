"""Parallelizing the models that a library is given."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tpcompile.api import parallelize
from tpcompile.integrations.installed import adopt_changes
from tpcompile.runtime.setup.planning import plan_among

OPTIONS = list(inspect.signature(parallelize).parameters)[2:]
#: The options that describe one model, and not a reference or reward model beside it.
_OF_ONE_MODEL = ("example_inputs", "overrides")


@dataclass
class Target:
    """What a library's models are parallelized with. The launcher's chooses when it is first read."""

    mesh: DeviceMesh
    options: Mapping[str, Any]

    def note_model(self, model: Any, report: Any = None) -> None:
        """Be told of a model that is loaded."""


def require_known(options: Mapping[str, Any], caller: str) -> None:
    if unknown := [name for name in options if name not in OPTIONS]:
        raise TypeError(f"{caller} got {unknown[0]}, but takes the options of parallelize: {', '.join(OPTIONS)}.")


def ensure_parallelized(model: nn.Module, mesh: DeviceMesh, options: Mapping[str, Any]) -> None:
    """Parallelize a dense model. In one that is parallelized, or holds such a one, take in what is new."""
    if (plan := plan_among(model.parameters())) is None:
        parallelize(model, mesh, **options)
        return
    if plan.mesh != mesh:
        raise ValueError(f"The model is parallelized over {plan.mesh}, which is not the {mesh} that trains it.")
    for name, value in for_others(options).items():
        if plan.options[name] != value:
            raise ValueError(
                f"The model is already parallelized, with {name}={plan.options[name]!r} and not {value!r}."
            )
    adopt_changes(model)


def for_others(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in _OF_ONE_MODEL}
