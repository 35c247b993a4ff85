"""The launcher's mesh and options. Those that no flag gives are chosen when a training loop first needs them."""

import functools
import os
import sys
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tpcompile.distributed.job import memory_of_rank, ranks_of_node
from tpcompile.distributed.mesh import init_mesh
from tpcompile.inspection import timing
from tpcompile.inspection.suggest import NothingFitsError, suggest
from tpcompile.integrations.models import Target

#: The tokens to a row, if the script's arguments do not say.
_USUAL_LENGTH = 2048
#: Rough figures of one rank on a CPU, over gloo.
_CPU = {
    "tflops": 0.1,
    "memory_bandwidth": 10,
    "link_bandwidth": 1,
    "network_bandwidth": 1,
    "latency": 200,
    "contention": 1,
    "host_gib": 2**-30,  # it is the device's memory, so offloading would gain nothing
}


@dataclass(frozen=True)
class Choice:
    sizes: Mapping[str, int]
    options: Mapping[str, Any]
    why: str

    @property
    def peers(self) -> int:
        return self.sizes.get("tp", 1) * self.sizes.get("cp", 1) * self.sizes.get("pp", 1)

    @property
    def data_rank(self) -> int:
        """This process's place along the data axes, which `init_mesh` puts inside pp, and outside cp and tp."""
        stages = self.sizes.get("pp", 1)
        return dist.get_rank() % (dist.get_world_size() // stages) // (self.peers // stages)


def tell(text: str) -> None:
    if (dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))) == 0:
        print(f"tpcompile: {text}", file=sys.stderr, flush=True)


class Launch(Target):
    """One run of a script. It is told of the models and arguments that the script makes, and chooses by them."""

    def __init__(self, sizes: Mapping[str, int], options: Mapping[str, Any]) -> None:
        self.flags = options
        if sizes:
            mesh = vars(self)["mesh"] = init_mesh(**sizes)  # type: ignore[arg-type]
            self.choice = Choice(dict(zip(mesh.mesh_dim_names or (), mesh.shape, strict=True)), {}, "as the flags say")
            self._announce()
        #: Whether the script has made a trainer or an accelerator, and whether an optimizer.
        self.has_loop = self.has_optimizer = False
        self.models: list[weakref.ref[nn.Module]] = []
        #: What is known of a micro-batch.
        self.rows, self.length = 1, 0
        self.dtype: torch.dtype | None = None

    def note_model(self, model: Any, report: Any = None) -> None:
        if isinstance(model, nn.Module):
            self.models.append(weakref.ref(model))

    def note_arguments(self, args: Any) -> None:
        """Take what a Trainer's arguments say."""
        self.rows = args.per_device_train_batch_size
        self.length = getattr(args, "max_length", None) or 0
        self.note_precision(args.mixed_precision)

    def note_precision(self, name: Any) -> None:
        """Take accelerate's or Lightning's word for it."""
        self.dtype = torch.bfloat16 if "bf16" in str(name) else torch.float16 if "16" in str(name) else None

    @functools.cached_property
    def choice(self) -> Choice:
        """It starts no collective, since one rank alone may ask how many data ranks there are."""
        everyone = {"dp": dist.get_world_size(), "tp": 1}
        models = [model for each in self.models if (model := each()) is not None]
        if not models:
            return Choice(everyone, {}, "because the script needed the mesh before it had a model")
        model = max(models, key=lambda each: sum(p.numel() for p in each.parameters() if p.requires_grad))
        config = model.config.get_text_config() if hasattr(getattr(model, "config", None), "get_text_config") else None  # type: ignore[operator,union-attr]
        length = min(self.length or _USUAL_LENGTH, getattr(config, "max_position_embeddings", None) or 2**30)
        try:
            best, *_ = suggest(
                model, dist.get_world_size(), ranks_of_node(), seq=length, batch=self.rows, param_dtype=self.dtype,
                float8=self.flags.get("float8", False), float8_speedup=timing.Device.float8_speedup, pipelines=False,
                **_device(),
            )  # fmt: skip
        except NothingFitsError as error:
            return Choice(everyone, {}, f"and memory may run out: {error}")
        except Exception as error:  # any mesh gives the same numbers
            return Choice(everyone, {}, f"because the model could not be estimated: {str(error).partition(chr(10))[0]}")
        left_out = "param_dtype", "memory_budget"  # the script and the flags say those
        options = {name: value for name, value in best.options.items() if name not in left_out}
        return Choice(best.mesh, options, f"as estimated for micro-batches of {self.rows} × {length} tokens")

    @functools.cached_property
    def mesh(self) -> DeviceMesh:  # type: ignore[override]
        """A collective."""
        dist.broadcast_object_list(first := [None if dist.get_rank() else self.choice])
        assert first[0] is not None
        if vars(self).setdefault("choice", first[0]).sizes != first[0].sizes:
            raise RuntimeError(
                f"This rank chose {self.choice.sizes}, and the first {first[0].sizes}. Pass --dp or --tp."
            )
        self.choice = first[0]
        self._announce()
        return init_mesh(**self.choice.sizes)  # type: ignore[arg-type]

    @property
    def has_mesh(self) -> bool:
        return "mesh" in vars(self)

    @property
    def options(self) -> Mapping[str, Any]:  # type: ignore[override]
        assert self.mesh is not None  # with which the ranks agree on the choice
        return {**self.choice.options, **self.flags}

    def _announce(self) -> None:
        chosen = {**self.choice.sizes, **self.choice.options, **self.flags}
        tell(f"running with {', '.join(f'{name}={value}' for name, value in chosen.items())}, {self.choice.why}")

    def tell_batch(self, rows: int | None, accumulation: int) -> None:
        ranks = dist.get_world_size() // self.choice.peers
        factors = f"{ranks} data ranks × {rows or 'the rows of a batch'} × {accumulation} accumulated"
        tell(
            f"the global batch is {ranks * rows * accumulation} rows: {factors}"
            if rows
            else f"the global batch is {factors}"
        )


def _device() -> dict[str, Any]:
    """Return the keywords of `suggest` for this rank's device. An unknown GPU is taken for an A100 of its size."""
    if not torch.cuda.is_available():
        return _CPU | {"memory_gib": memory_of_rank(torch.device("cpu")) / 2**30}
    gpu = torch.device("cuda", torch.cuda.current_device())
    return {
        "gpu": timing.name_of(gpu) or "a100",
        "memory_gib": torch.cuda.get_device_properties(gpu).total_memory / 2**30,
        "host_gib": memory_of_rank(torch.device("cpu")) / 2**30,
    }
