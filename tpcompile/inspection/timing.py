"""An estimate of a step's time, from a rank's matrix work, bytes and collectives, on a table of devices."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from tpcompile.distributed import Axes
from tpcompile.inspection.traffic import Collective
from tpcompile.passes.memory.accounts import Account

#: The shares of the data sheets' rates that products, attention kernels and transfers reach.
_PRODUCTS, _ATTENTION, _TRANSFERS = 0.55, 0.35, 0.7
#: A causal kernel skips half its tiles, and its backward is this many forwards.
_CAUSAL, _ATTENTION_BACKWARD = 0.5, 2.5
#: How often a written value is read or written in backward, for once in forward, and AdamW's state in its step.
_BACKWARD_PASSES, _OPTIMIZER_PASSES = 2, 2.5
#: float8 adds this many, for its maxima, casts and transposes.
_CASTING = 1
#: No device has figures beyond these, and between them no estimate overflows.
_LEAST, _MOST = 1e-12, 1e12


class Seconds(dict[str, float]):
    """A time, by what it is spent on: "work", "recompute", or something for which the device waits."""

    @property
    def total(self) -> float:
        return sum(self.values())

    def __add__(self, other: Mapping[str, float]) -> "Seconds":
        return Seconds({part: self.get(part, 0) + other.get(part, 0) for part in {**self, **other}})

    def __mul__(self, factor: float) -> "Seconds":
        return Seconds({part: seconds * factor for part, seconds in self.items()})

    def scaled_to(self, total: float) -> "Seconds":
        return self * (total and total / self.total)


@dataclass(frozen=True)
class Device:
    """From data sheets. Bandwidths are in GB/s, for one device and one direction."""

    memory_gib: float
    #: Of dense 16-bit products.
    tflops: float
    memory_bandwidth: float
    #: To the node's other devices, and to other nodes.
    link_bandwidth: float
    network_bandwidth: float
    #: Microseconds: of a collective that sends nothing, and the host's for each node of the graph, both ways.
    latency: float = 20
    host: float = 40
    #: The share of a transfer's time that work beside it loses. It is 1 on a CPU, whose cores do both.
    contention: float = 0.1
    #: To the host's memory, and how much of that a usual machine has for each device.
    pcie_bandwidth: float = 32
    host_gib: float = 256
    #: How many times as fast its products are in float8, or 0 if it has none.
    float8_speedup: float = 1.8


DEVICES = {
    "b200": Device(178, 2250, 8000, 900, 50, pcie_bandwidth=64),
    "h200": Device(139, 989, 4800, 450, 50, pcie_bandwidth=64),
    "h100": Device(79, 989, 3350, 450, 50, pcie_bandwidth=64),
    "a100": Device(79, 312, 2039, 300, 25, float8_speedup=0),
    "a100-40": Device(39, 312, 1555, 300, 25, float8_speedup=0),
    "l40s": Device(44, 362, 864, 32, 12.5),
    "rtx4090": Device(23.5, 165, 1008, 16, 1.25, host_gib=64),
}


def device_named(gpu: str, figures: Mapping[str, Any]) -> Device:
    """Return a GPU of the table, with these figures in place of its own."""
    if str(gpu).lower() not in DEVICES:
        raise ValueError(f"There is no GPU {gpu!r}. Take one of {', '.join(DEVICES)}, and change its figures.")
    names = [each.name for each in fields(Device)]
    for name, value in figures.items():
        if name not in names:
            raise TypeError(f"{name} is neither an argument nor one of a GPU's figures: {', '.join(names)}.")
        require_figure(name, value)
    if figures.get("contention", 0) > 1:
        raise ValueError(f"contention is a share, so it is at most 1, but is {figures['contention']!r}.")
    return replace(DEVICES[gpu.lower()], **figures)


def require_figure(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not _LEAST <= value <= _MOST:
        raise ValueError(f"{name} must be a positive number, from {_LEAST:g} to {_MOST:g}, but is {value!r}.")


def transfer_seconds(sent: Collective, axes: Axes, device: Device, per_node: int) -> float:
    members = list(axes.storage if sent.axis == "dp" else axes)
    at = [axis.name for axis in members].index(sent.axis)
    ranks, stride = members[at].size, Axes(*members[:at]).size
    volumes = {"all-gather": ranks - 1, "all-reduce": 2 * (ranks - 1) / ranks, "send": 1}
    volume, is_ring = volumes.get(sent.kind, (ranks - 1) / ranks), sent.kind not in ("all-to-all", "send")
    rate = device.link_bandwidth
    if stride * ranks > per_node:  # a ring leaves a node through the network cards of all its ranks there
        rate = min(rate, device.network_bandwidth * (max(1, per_node // stride) if is_ring else 1))
    return device.latency * 1e-6 + volume * sent.bytes / (rate * 1e9 * _TRANSFERS)


def micro_batch_seconds(
    segments: Iterable[tuple[Account, Sequence[Collective]]], axes: Axes, device: Device, per_node: int,
    trains: bool = True,
) -> Seconds:  # fmt: skip
    """Weights and gradients travel beside the work, also to the host, which launches kernels beside both. Other
    collectives are exposed, and count as recomputation where a checkpoint repeats them.

    Without `trains`, only forward counts.
    """
    busy, beside, launches, copies = Seconds(), Seconds(), 0.0, 0.0
    for own, collectives in segments:
        busy += _kernel_seconds(own, device, trains)
        launches += len(own.nodes) * device.host * 1e-6 * (1 if trains else 0.5)
        copies += (own.fetched + own.refetched * trains) / (device.pcie_bandwidth * 1e9 * _TRANSFERS)
        for sent in (sent for sent in collectives if trains or sent.phase == "forward"):
            seconds = transfer_seconds(sent, axes, device, per_node)
            cause = "experts" if (sent.axis, sent.kind) == ("dp", "all-to-all") else sent.axis
            if cause.startswith("dp"):
                beside += {cause: seconds}
            else:
                busy += {"recompute" if sent.repeated else cause: seconds}
    longest = max(busy, beside, Seconds(launches=launches), Seconds(offload=copies), key=lambda time: time.total)
    contended = beside.scaled_to(device.contention * min(busy.total, beside.total))
    return busy + longest.scaled_to(longest.total - busy.total) + contended


def _kernel_seconds(own: Account, device: Device, trains: bool) -> Seconds:
    products, attention = own.work - own.attention + own.backward, own.attention * _CAUSAL
    in_float8 = own.in_8_bits and own.in_8_bits / (products + own.repeated) * (1 - 1 / device.float8_speedup)

    def seconds(products: float, attention: float, passes: float) -> float:
        multiplications = products * (1 - in_float8) / _PRODUCTS + attention / _ATTENTION
        return 2 * multiplications / (device.tflops * 1e12) + own.written * passes / (device.memory_bandwidth * 1e9)

    passes = 1 + _CASTING * bool(own.in_8_bits)
    if not trains:
        return Seconds(work=seconds(products - own.backward, attention, passes))
    return Seconds(
        work=seconds(products, attention * (1 + _ATTENTION_BACKWARD), passes + _BACKWARD_PASSES),
        recompute=seconds(own.repeated, attention * bool(own.repeated), bool(own.recomputed)),
    )


def optimizer_seconds(accounts: Iterable[Account], gradients: int, device: Device) -> Seconds:
    """AdamW reads weights, gradients and two moments. Offloaded ones come from the host while others go back."""
    copies = sum(own.offloaded_gradients for own in accounts) / (device.pcie_bandwidth * 1e9 * _TRANSFERS)
    return Seconds(work=gradients * _OPTIMIZER_PASSES / (device.memory_bandwidth * 1e9), offload=copies) * 4


def name_of(device: torch.device) -> str | None:
    """Return a GPU's key in `DEVICES`, if it has one."""
    name = torch.cuda.get_device_name(device).lower().replace("rtx ", "rtx") if device.type == "cuda" else ""
    return next((key for key in DEVICES if re.search(rf"(\b|g){key}\b", name)), None)
