"""The `tpcompile` command."""

import atexit
import contextlib
import dataclasses
import gc
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from json import dumps
from pathlib import Path
from typing import Any, NoReturn

import click
import torch
import torch.distributed as dist
import torch.multiprocessing
from rich.console import Console

import tpcompile
from tpcompile.checkpoint import quantized
from tpcompile.distributed import Axes
from tpcompile.distributed.axes import ROLES
from tpcompile.inspection import advice, models, terminal
from tpcompile.inspection.dry_run import axes_like
from tpcompile.inspection.models import ModelSpec
from tpcompile.inspection.suggest import MOST_GPUS
from tpcompile.inspection.timing import DEVICES, Device, require_figure
from tpcompile.launcher import running
from tpcompile.passes.ir.setting import MICRO_BATCHES, Options
from tpcompile.passes.pipeline import SHOWN

#: Each rank of `verify` is a process that holds the model twice.
_MOST_PROCESSES = 64
_UNITS = {
    "memory_gib": "GiB",
    "host_gib": "GiB of the host's memory for each",
    "tflops": "16-bit TFLOP/s",
    "latency": "µs a collective",
    "host": "µs a node",
    "contention": "shares of 1",
    "float8_speedup": "times its 16-bit rate",
}


class _Count(click.IntRange):
    def fail(self, message: str, param: Any = None, ctx: Any = None) -> NoReturn:
        """Report it in one line and with the status 1, like every other mistake."""
        kind = "a positive integer" if self.min else "0 or a positive integer"
        raise click.ClickException(f"{param.opts[0]} must be {kind}, up to {self.max:,}: {message}")


def _number(text: str) -> Any:
    """Return the number that a flag gives, or else its text, for the check that follows to refuse."""
    try:
        return float(text)
    except ValueError:
        return text


def _figure(context: click.Context, flag: click.Parameter, value: Any) -> Any:
    if value is not None:
        with _errors_in_one_line():
            require_figure(flag.opts[0], value)
    return value


def _padding(text: str) -> float:
    if isinstance(share := _number(text), str) or not 0 <= share < 1:
        raise click.ClickException(f"--padding must be a share, from 0 to below 1, but is {text!r}.")
    return share


def _budget(text: str) -> float | str | None:
    if text in ("auto", "none"):
        return None if text == "none" else text
    with _errors_in_one_line():
        require_figure("--memory-budget, unless it is auto or none,", budget := _number(text))
    return budget


def _memory_budget(has_device: bool) -> Callable[[Callable[..., None]], Callable[..., None]]:
    text = f"Recompute as few blocks as fit into so many GiB{', or into what is free' * has_device}."
    default, metavar = ("auto", "GIB|auto|none") if has_device else ("none", "GIB|none")
    return click.option("--memory-budget", type=_budget, default=default, show_default=True, metavar=metavar, help=text)


_micro_batches = click.option(
    "--micro-batches", type=_Count(1, 2**20), help="The parts into which a pipeline cuts a batch."
)


def _model_options(tp: int, batch: int, seq: int) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for name, default, most, text in reversed(
            [
                ("--tp", tp, 1024, "Tensor-parallel ranks."),
                ("--dp", 1, 2**20, "Data-parallel ranks."),
                ("--cp", 1, 1024, "Context-parallel ranks."),
                ("--lora", None, models.MOST_RANK, "Add adapters of this rank to every linear layer."),
                ("--batch", batch, models.MOST_TOKENS, "Rows for each dp rank."),
                ("--seq", seq, models.MOST_TOKENS, "Tokens to a row."),
                ("--layers", None, models.MOST_LAYERS, "Build only this many layers."),
            ]
        ):
            kind = _Count(1, most)
            command = click.option(name, type=kind, default=default, show_default=True, help=text)(command)
        text = "The share of the batch that is padding."
        command = click.option("--padding", type=_padding, default=0, metavar="SHARE", help=text)(command)
        text = "How many tokens all rows begin with."
        command = click.option("--prefix", type=_Count(0, models.MOST_TOKENS), default=0, help=text)(command)
        text = "Skip padding, and compute a common prefix once."
        command = click.option("--compact-tokens/--no-compact-tokens", default=True, help=text)(command)
        text = "Compute again in backward: each block's cheap ops, or all of it."
        command = click.option("--recompute", type=click.Choice(["selective", "full"]), help=text)(command)
        command = _memory_budget(has_device=False)(command)
        text = "Keep weights, gradients and optimizer state on the host."
        command = click.option("--offload", is_flag=True, help=text)(command)
        text = "Keep each expert on one dp rank, and send it its tokens."
        return click.argument("model")(click.option("--expert-parallel", is_flag=True, help=text)(command))

    return decorate


def _switches(command: Callable[..., None]) -> Callable[..., None]:
    """Add `--name/--no-name` for each option of `parallelize` that is true or false."""
    for each in reversed(dataclasses.fields(Options)):
        if isinstance(each.default, bool):
            name = each.name.replace("_", "-")
            command = click.option(f"--{name}/--no-{name}", default=None, help=f"As {each.name} of parallelize.")(
                command
            )
    return command


def _taken_options(flags: dict[str, Any]) -> dict[str, Any]:
    """Take the options of `parallelize` out of a command's flags."""
    return {each.name: flags.pop(each.name) for each in dataclasses.fields(Options) if each.name in flags}


def _one_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [""]
    return (
        lines[0] if isinstance(error, ValueError | OSError | AssertionError) else f"{type(error).__name__}: {lines[0]}"
    )


@contextlib.contextmanager
def _errors_in_one_line() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if os.environ.get("TPCOMPILE_TRACEBACK"):
            raise
        raise click.ClickException(_one_line(error)) from error


@click.group()
def main() -> None:
    """Run a training script on a mesh, or see and prove what tpcompile does with a model.

    MODEL is a hub name, a folder with a config.json, or file.py:factory, where the factory returns a model or
    (model, example inputs). No weights are read. Set TPCOMPILE_TRACEBACK=1 to see where an error came from.
    """
    atexit.register(gc.freeze)  # or Python spends seconds on a large model's graphs before it exits


@main.command(context_settings={"allow_interspersed_args": False})
@click.option("--dp", type=_Count(1, 2**20), help="Ranks that shard the weights and get different batches.")
@click.option("--tp", type=_Count(1, 1024), help="Tensor-parallel ranks.")
@click.option("--cp", type=_Count(1, 1024), help="Context-parallel ranks.")
@click.option("--pp", type=_Count(1, 1024), help="Stages of a pipeline.")
@click.option("--dp-replicate", type=_Count(1, 2**20), help="Copies of the sharded model.")
@click.option("--ranks", type=_Count(1, 2**20), help="Processes to start. [default: one for each GPU]")
@click.option(
    "--backend", type=click.Choice(["inductor", "eager"]), help="eager compiles no kernels, and starts sooner."
)
@click.option("--timeout", type=_Count(1, 2**20), help="Minutes that a rank waits in a collective.")
@click.option("--param-dtype", type=click.Choice(["bfloat16", "float16"]), help="Gather and multiply in this dtype.")
@click.option("--reduce-dtype", type=click.Choice(["float32", "bfloat16"]), help="Average gradients in this.")
@click.option("--recompute", type=click.Choice(["selective", "full"]), help="Compute again in backward.")
@_micro_batches
@_memory_budget(has_device=True)
@_switches
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(
    script: str, arguments: tuple[str, ...], is_module: bool, ranks: int | None, timeout: int | None, **flags: Any
) -> None:
    """Run an unchanged training script, with its models loaded in shards and its trainer made ours.

    It starts the ranks, or joins those of torchrun or Slurm. The flags are the sizes of init_mesh and the options of
    parallelize. Without sizes it chooses as suggest does. Whatever follows SCRIPT is the script's.
    """
    given = {name: value for name, value in flags.items() if value is not None}
    sizes = {name: given.pop(name) for name in ROLES if name in given}
    options = {name: getattr(torch, value) if name.endswith("dtype") else value for name, value in given.items()}
    with _errors_in_one_line():
        found, ranks = running.Script.found(script, is_module, arguments), running.ranks_to_start(sizes, ranks)
    if ranks:
        sys.exit(running.start(ranks, sys.argv[1:]))
    running.run_on_rank(found, sizes, options, timeout)


@main.command()
@_model_options(tp=2, batch=1, seq=512)
@click.option(
    "--pp", type=_Count(1, 1024), default=1, help="Stages of a pipeline. --batch is then a row for each micro-batch."
)
@_micro_batches
@click.option(
    "--dtype", type=click.Choice(["float32", "bfloat16", "float16"]), help="Of the weights. [default: the config's]"
)
@click.option("--param-dtype", type=click.Choice(["bfloat16", "float16"]), help="Gather and multiply in this dtype.")
@click.option(
    "--reduce-dtype", type=click.Choice(["float32", "bfloat16"]), default="float32", help="Average gradients in this."
)
@click.option("--quantize", type=click.Choice(quantized.NAMES), help="Store linear layers and experts in 4 bits.")
@click.option("--float8", is_flag=True, help="Gather and multiply the large linears of blocks in 8 bits.")
@click.option("--sequence-parallel", is_flag=True, help="Split norms and the residual stream by tokens.")
@click.option("--keep-weights", is_flag=True, help="Keep gathered weights from forward to backward.")
@click.option("--joined-loss/--no-joined-loss", default=True, help="Take a mean loss over all dp ranks' batches.")
@click.option("--checkpointing", is_flag=True, help="Turn on a transformers model's gradient checkpointing.")
@click.option("--after", metavar="PASS", help=f"Show the change of one pass: {', '.join(SHOWN)}.")
@click.option("--backward", is_flag=True, help="Show the backward's collectives in the graph.")
@click.option("--full", is_flag=True, help="Show every node and parameter.")
@click.option("--html", type=click.Path(path_type=Path), help="Also write a page with both graphs.")
@click.option("--json", is_flag=True, help="Print JSON instead.")
def diff(
    model: str, tp: int, dp: int, cp: int, pp: int, dtype: str | None, param_dtype: str | None, checkpointing: bool,
    after: str | None, backward: bool, full: bool, html: Path | None, json: bool, **sizes: Any,
) -> None:  # fmt: skip
    """Show the dense graph beside one rank's, with layouts, collectives and memory."""
    options = _taken_options(sizes) | {"param_dtype": getattr(torch, param_dtype) if param_dtype else None}
    options["reduce_dtype"] = getattr(torch, str(options["reduce_dtype"]))
    if pp > 1 and click.get_current_context().get_parameter_source("batch") is click.core.ParameterSource.DEFAULT:
        sizes["batch"] = options["micro_batches"] or MICRO_BATCHES * pp
    with _errors_in_one_line():
        built, inputs = ModelSpec(model, **sizes).build("meta", getattr(torch, dtype) if dtype else None)
        if checkpointing:
            built.gradient_checkpointing_enable()
        report = tpcompile.explain(built, tp, dp, inputs, cp=cp, pp=pp, after=after, **options)
        if sizes["layers"]:
            report.model += f", cut to {sizes['layers']} layer{'s' * (sizes['layers'] > 1)},"
        if html:
            html.write_text(report.html(), encoding="utf-8")
    console = Console()
    if json or not console.is_terminal:
        click.echo(report.json() if json else report.text(full=full, backward=backward))
    else:
        console.width = min(console.width, terminal.WIDTH)
        terminal.show(report, console, full, backward)


def _device_options(command: Callable[..., None]) -> Callable[..., None]:
    for each in reversed(dataclasses.fields(Device)):
        text = f"In place of the GPU's own, in {_UNITS.get(each.name, 'GB/s')}."
        flag = f"--{each.name.replace('_', '-')}"
        command = click.option(flag, type=_number, callback=_figure, metavar="NUMBER", help=text)(command)
    return command


@main.command()
@click.argument("model")
@click.option("--gpus", type=_Count(1, MOST_GPUS), required=True)
@click.option("--per-node", type=_Count(1, MOST_GPUS), help="[default: all, up to 8]")
@click.option("--gpu", default="h100", show_default=True, help=f"One of {', '.join(DEVICES)}.")
@click.option(
    "--batch", type=_Count(1, models.MOST_TOKENS), default=1, help="Rows to a micro-batch. A pair of DPO is two."
)
@click.option("--seq", type=_Count(1, models.MOST_TOKENS), default=4096, show_default=True, help="Tokens to a row.")
@click.option("--lora", type=_Count(1, models.MOST_RANK), help="Train adapters of this rank, on a bf16 base.")
@click.option("--quantize", type=click.Choice(quantized.NAMES), help="Store that base in 4 bits.")
@click.option(
    "--reference", is_flag=False, flag_value="", metavar="[MODEL]",
    help="Count a frozen model's weights and forward, as for DPO. Without a name it is a copy of the model or, with "
    "--lora, the same weights with the adapters switched off.",
)  # fmt: skip
@click.option("--float8", is_flag=True, help="Multiply the large linears of blocks in 8 bits.")
@click.option("--json", is_flag=True, help="Print JSON instead.")
@_device_options
def suggest(
    model: str, gpus: int, per_node: int | None, gpu: str, batch: int, seq: int, lora: int | None,
    quantize: str | None, reference: str | None, float8: bool, json: bool, **device: Any,
) -> None:  # fmt: skip
    """Rank the meshes and options that fit by their estimated time, and print how to start the fastest."""
    figures = {name: figure for name, figure in device.items() if figure is not None}
    with _errors_in_one_line():
        found = tpcompile.suggest(
            model, gpus, per_node, gpu, seq, batch=batch, lora=lora, quantize=quantize,
            reference=reference == "" or reference, float8=float8, **figures,
        )  # fmt: skip
    if json:
        click.echo(dumps(list(map(dataclasses.asdict, found)), indent=1, default=str))
    else:
        click.echo(advice.suggestions(found, f"{gpus} × {gpu}", min(max(Console().width, 80), terminal.WIDTH)))


@main.command()
@_model_options(tp=2, batch=2, seq=16)
@click.option("--pp", type=_Count(1, 1024), default=1, show_default=True, help="Stages of a pipeline.")
@_micro_batches
@click.option("--backend", type=click.Choice(["eager", "inductor"]), default="eager", show_default=True)
def verify(model: str, tp: int, dp: int, cp: int, pp: int, backend: str, **sizes: Any) -> None:
    """Start local ranks, and compare outputs and every gradient with the dense model's, in fp32."""
    options = _taken_options(sizes) | {"backend": backend}
    spec = ModelSpec(model, **sizes)
    with _errors_in_one_line(), tempfile.TemporaryDirectory() as folder:
        if (axes := axes_like(dp, cp, tp, pp)).size > _MOST_PROCESSES:
            raise ValueError(f"verify starts a process for each rank, up to {_MOST_PROCESSES}, and not {axes.size:,}.")
        if getattr(spec.build("meta")[0], "is_loaded_in_4bit", False):  # other mistakes show before any rank starts too
            raise ValueError(f"{model} is in 4 bits, and verify makes up fp32 weights. Use the plain model's config.")
        try:
            torch.multiprocessing.spawn(_verify_on_rank, (spec, axes, options, Path(folder)), axes.size)
        except torch.multiprocessing.ProcessRaisedException as error:
            if os.environ.get("TPCOMPILE_TRACEBACK"):
                raise
            raise ValueError((Path(folder) / str(error.error_index)).read_text(encoding="utf-8")) from error
        passed, _, message = (Path(folder) / "0").read_text(encoding="utf-8").partition(" ")
    if passed != "ok":
        raise click.ClickException(message)
    click.echo(f"On {axes.sizes}, {message}")


def _verify_on_rank(rank: int, spec: ModelSpec, axes: Axes, options: dict[str, Any], folder: Path) -> None:
    ranks, result = axes.size, folder / str(rank)
    try:
        torch.set_num_threads(max(1, (os.cpu_count() or 1) // ranks))
        if on_gpus := torch.cuda.device_count() >= ranks:
            torch.cuda.set_device(rank)
        dist.init_process_group("nccl" if on_gpus else "gloo", (folder / "store").as_uri(), rank=rank, world_size=ranks)
        torch.manual_seed(0)
        model, inputs = spec.build("cpu", torch.float32)
        for parameter in model.parameters():  # a zero bias or adapter would hide a mistake
            if parameter.is_floating_point() and parameter.min() == parameter.max():
                parameter.data.add_(0.02 * torch.randn_like(parameter))
        mesh = tpcompile.init_mesh(axes.dp.size, axes.tp.size, cp=axes.cp.size, pp=axes.pp.size)
        outcome = f"ok {tpcompile.verify(model, mesh, inputs, **options)}"
    except tpcompile.MismatchError as error:
        outcome = f"differs {error}"
    except Exception as error:
        result.write_text(_one_line(error), encoding="utf-8")
        raise
    result.write_text(outcome, encoding="utf-8")
    dist.destroy_process_group()
