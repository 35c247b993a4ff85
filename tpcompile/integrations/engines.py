"""TRL's `use_vllm`: the engine gets `dense_weights`, and peers get the same completions."""

import contextlib
import copy
import itertools
import random
import sys
from collections.abc import Iterator
from typing import Any

import accelerate
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from tpcompile.checkpoint import contents, merging
from tpcompile.checkpoint.huggingface import base_of, has_adapters
from tpcompile.compat.libraries import replaced, require_known_weight_sync
from tpcompile.compat.modules import swapped
from tpcompile.distributed import rng
from tpcompile.distributed.hosts import Hosts
from tpcompile.integrations import data_ranks

_TRL = "trl.generation.vllm_generation"


class WithEngine:
    """What stands before a trainer of TRL's that may generate with vLLM."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        stock = sys.modules[_TRL].VLLMGeneration
        ours = type(stock.__name__, (_Generation, stock), {})
        with contextlib.ExitStack() as stack:
            for module in filter(None, (sys.modules.get(each.__module__) for each in type(self).__mro__)):
                if vars(module).get("VLLMGeneration") is stock:
                    stack.enter_context(replaced(module, VLLMGeneration=ours))
            super().__init__(*args, **kwargs)


class _Generation:
    """What stands before TRL's `VLLMGeneration`. It sees every process, because vLLM's ranks are those of the job."""

    def __init__(self: Any, model: Any, accelerator: Any, *args: Any, **kwargs: Any) -> None:
        require_known_weight_sync(super())
        _require_ties_kept(model)
        self.of_data_ranks, self.axes = accelerator, accelerator.mesh_axes
        of_processes = copy.copy(accelerator)
        of_processes.__class__ = accelerate.Accelerator
        with _seeded(0, 0, accelerator.device):  # vLLM seeds the global generators by its rank alone
            super().__init__(model, of_processes, *args, **kwargs)  # type: ignore[call-arg]

    def _iter_named_params(self: Any) -> Iterator[tuple[str, Tensor]]:
        """vLLM before 0.33 takes them on CUDA streams that wait neither for the optimizer nor for each other."""
        synchronize = torch.get_device_module(self.accelerator.device).synchronize
        synchronize()
        for named in contents.dense_weights(self.model):
            synchronize()
            yield named

    def sync_weights(self: Any) -> None:
        """For a server that takes adapters, TRL's main process saves them from the model. So they are whole then."""
        weights = self.model.named_parameters() if getattr(self, "lora_sync", False) else ()
        with swapped(self.model, {name: each.full_tensor() for name, each in weights if "lora_" in name}):
            super().sync_weights()  # type: ignore[misc]

    def generate(self: Any, prompts: list[Any], images: list[Any] | None, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Return TRL's lists, which have an entry for each prompt or are `None`."""
        generate = super().generate  # type: ignore[misc]
        if self.mode == "server":
            with (
                replaced(self, accelerator=self.of_data_ranks),
                replaced(sys.modules[_TRL], gather_object=lambda items: data_ranks.joined_lists(items, self.axes)),
            ):
                return generate(prompts, images, *args, **kwargs)
        # Every process has an engine or a part of one, so each peer completes a share of the prompts.
        peers = self.axes.peers
        share = slice(len(prompts) * peers.rank // peers.size, len(prompts) * (peers.rank + 1) // peers.size)
        with self._engines_rng():
            own = generate(prompts[share], images and images[share], *args, **kwargs)
        shares = zip(*Hosts(peers, "completions").gather(own), strict=True)
        return tuple(None if None in parts else list(itertools.chain(*parts)) for parts in shares)

    def _engines_rng(self: Any) -> contextlib.AbstractContextManager[None]:
        """Give the ranks of one engine one RNG state, and each engine another.

        vLLM samples from the global generators. Peers share those, so their engines would complete a prompt alike.
        """
        seed = [int(torch.randint(2**62, (), device="cpu"))]
        if self.tensor_parallel_size > 1:
            dist.broadcast_object_list(seed, group=self.tp_group, group_src=0)
        return _seeded(seed[0], self.accelerator.process_index // self.tensor_parallel_size, self.accelerator.device)


@contextlib.contextmanager
def _seeded(seed: int, engine: int, device: torch.device) -> Iterator[None]:
    """Seed torch's, NumPy's and Python's global generators for one block of code."""
    states = random.getstate(), np.random.get_state()
    with rng.seeded(seed, engine, device):
        accelerate.utils.set_seed(torch.initial_seed() % 2**32)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


def _require_ties_kept(model: Any) -> None:
    if has_adapters(model) and contents.unties(base_of(model), merging.merged(model)):
        raise ValueError(
            "The model ties its head to its token table, and vLLM holds them as one tensor, so it cannot take adapters "
            "on them. Leave them out of target_modules, or train them as modules_to_save with ensure_weight_tying=True."
        )
