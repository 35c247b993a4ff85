"""One rank of a large mesh on the mock GPU, and what it asks of the device."""

import contextlib
import copy
import ctypes
import os
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from unittest import mock

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # registers the "fake" backend
import transformers
from torch.distributed import distributed_c10d

import tpcompile
from tpcompile.checkpoint import huggingface, initialize, quantized
from tpcompile.runtime.in_step import batches

GIB = 2**30
COLLECTIVES = ("all_gather", "all_reduce", "all_to_all", "reduce_scatter", "send")
LLAMA_8B = {
    "vocab_size": 128_256, "hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": 8, "use_cache": False,
}  # fmt: skip
LLAMA_70B = LLAMA_8B | {
    "hidden_size": 8192, "intermediate_size": 28_672, "num_hidden_layers": 80, "num_attention_heads": 64,
}  # fmt: skip
SMALL = {
    "vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1,
    "num_attention_heads": 4, "num_key_value_heads": 2, "use_cache": False,
}  # fmt: skip


def _new_group(size, *args, start=distributed_c10d._new_process_group_helper, **options):
    """From torch 2.15 on, a group is split from the default one, and asks NCCL for its size."""
    with mock.patch.dict(os.environ, MOCK_GPU_PART=str(size)):
        return start(size, *args, **options)


@contextlib.contextmanager
def as_first_rank(ranks, **options):
    """A job on torch's real ProcessGroupNCCL, whose other ranks do not exist."""
    torch.cuda.set_device(0)
    dist.init_process_group("cpu:fake,cuda:nccl", store=dist.HashStore(), rank=0, world_size=ranks, **options)
    job = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    try:
        with (
            mock.patch.dict(os.environ, job),
            mock.patch.object(distributed_c10d, "_new_process_group_helper", _new_group),
            mock.patch.object(batches, "_FIRST_CALLS", 0),  # that check compares values, and these are garbage
            mock.patch("tpcompile.distributed.job._ram", lambda: 2048 * GIB),  # of a node with eight H100s
            torch.backends.cudnn.flags(enabled=False),
        ):
            yield
    finally:
        dist.destroy_process_group()
        torch.compiler.reset()


@contextlib.contextmanager
def mesh_of(dp=1, tp=1, dp_replicate=1, cp=1, pp=1):
    with as_first_rank(dp * tp * dp_replicate * cp * pp):
        yield tpcompile.init_mesh(dp, tp, cp=cp, dp_replicate=dp_replicate, pp=pp)


def llama(sizes=SMALL, checkpointing=False, **changes):
    """On the meta device."""
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | changes))
    if checkpointing:
        model.gradient_checkpointing_enable()
    return model.train()


def parallelized(model, mesh, param_dtype=torch.bfloat16, **options):
    tpcompile.init_weights(tpcompile.parallelize(model, mesh, param_dtype=param_dtype, strict=True, **options))
    return model


def built(config, lora=None, quantize=None):
    """On the meta device. With adapters its base is in bf16, and with `quantize` in 4 bits."""
    in_4_bits = quantized.config_named(quantize, torch.bfloat16)
    with torch.device("meta"):
        config = copy.deepcopy(config)
        model = huggingface.from_config(config, torch.bfloat16 if lora else torch.float32, quantization=in_4_bits)
        return (huggingface.with_adapters(model, lora) if lora else model).train()


def as_if_loaded(model):
    initialize.fill_buffers(model)
    for parameter in model.parameters():
        parameter.detach().zero_()
    return model


def text(rows=1, tokens=64):
    """Full rows that share no prefix."""
    ids = torch.arange(rows, device="cpu")[:, None].repeat(1, tokens).pin_memory().cuda(non_blocking=True)
    return {"input_ids": ids, "labels": ids}


def training_step(model, scaled=False):
    """A function of a batch: forward, backward, clipping and fused AdamW. `scaled` adds a `GradScaler`."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, scaler = torch.optim.AdamW(trainable, fused=True), torch.amp.GradScaler(enabled=scaled)

    def step(batch):
        scaler.scale(model(**batch).loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step


@dataclass
class Sent:
    kind: str
    #: What a rank sends, also in an all-gather or all-reduce, gets from a reduce-scatter, or keeps in an all-to-all.
    bytes: int
    #: The matrix products between its start and the point at which their stream waits for it. 0 means exposed.
    beside: int = 0


@dataclass
class Trace:
    """The calls that the mock has logged. Each is its kind, its stream, and its own figures."""

    calls: list = field(default_factory=list)
    peak_bytes: int = 0

    @property
    def counts(self):
        """By kind. "kernel" is any launch or copy but a product or a collective, and "sync" a wait of the host."""
        return Counter(call[0] for call in self.calls)

    @property
    def unaligned(self):
        """The sizes of the products that cuBLAS would run on its slow kernels."""
        return {tuple(map(int, call[2:5])) for call in self.calls if call[0] == "product" and int(call[5]) < 16}

    def sent(self, kind=None, at_least=0, coalesced=False):
        """With `coalesced`, collectives of one kind with no kernel between them count as one, as a block's do."""
        follows, events, sent, running = defaultdict(set), {}, [], set()
        latest = None
        for name, stream, *rest in self.calls:
            is_joined = coalesced and latest == (name, stream)
            latest = latest if name in ("record", "wait") else (name, stream)
            if name == "record":
                events[rest[0]] = set(follows[stream])
            elif name == "wait":
                follows[stream] |= events.get(rest[0], set())
            elif name in COLLECTIVES and is_joined:
                sent[-1].bytes += int(rest[0])
            elif name in COLLECTIVES:
                follows[stream].add(len(sent))
                running.add(len(sent))
                sent.append(Sent(name, int(rest[0])))
            elif name == "product":
                running -= follows[stream]
                for index in running:
                    sent[index].beside += 1
        return [each for each in sent if kind in (None, each.kind) and each.bytes >= at_least]


@contextlib.contextmanager
def traced():
    """Gives a `Trace`, which is filled when the block ends."""
    device, trace = ctypes.CDLL(None), Trace()
    torch.cuda.reset_peak_memory_stats()
    with tempfile.NamedTemporaryFile("r") as file:
        device.mock_log(file.name.encode())
        try:
            yield trace
        finally:
            device.mock_log(None)
        trace.calls, trace.peak_bytes = [line.split() for line in file], torch.cuda.max_memory_allocated()


def steady(step, batch):
    """The trace of a third step, in which the host must not wait. If it does, the error names the line."""
    for _ in range(2):
        step(batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with traced() as trace:
            step(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trace.counts["sync"] == 0 and trace.counts["product"] > 0
    return trace


def attention_kernels(step, batch):
    """Such as "flash" and "flash_backward"."""
    step(batch)  # tracing must not be profiled
    with torch.autograd.profiler.profile(use_kineto=False) as profile:
        step(batch)
    names = (event.name for event in profile.function_events if event.name.startswith("aten::_scaled_dot_product_"))
    return sorted({name.removeprefix("aten::_scaled_dot_product_").replace("_attention", "") for name in names})
