"""When one rank fails, the others end with an error that names the axis. Long runs level off."""

import contextlib
import gc
import math
import multiprocessing
import os
import pickle
import re
import signal
import time
import warnings
from datetime import timedelta
from unittest import mock

import parity
import plain_models as plain
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import zoo
from parity import BOTH, DP2, mesh_id, own_rows, pair
from ranks import TIMEOUT_S, names_of, wide
from torch._dynamo.utils import counters
from torch.distributed.checkpoint import filesystem

import tpcompile
from tpcompile.compat.distributed import set_timeout
from tpcompile.distributed import Axes, Axis, collectives, identifiers
from tpcompile.distributed.messages import Mail
from tpcompile.ops import flat

TIMEOUT = timedelta(seconds=240)


def _die(*args):
    os.kill(os.getpid(), signal.SIGKILL)


def _raise(*args):
    raise KeyError("the user's own mistake")


def _job(rank, shape, folder, train, *args):
    """`train` yields when its fault is next. A rank then writes down its error and exits, as a script would."""
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.path.exists("/sys/class/net/lo") else "lo0"
    dist.init_process_group("gloo", (folder / "store").as_uri(), TIMEOUT, math.prod(shape), rank)
    steps = train(tpcompile.init_mesh(**dict(zip(names_of(shape), shape, strict=True)), timeout=TIMEOUT), *args)
    next(steps)
    dist.barrier()
    start = time.monotonic()
    try:
        next(steps, None)
    except tpcompile.CollectiveError as error:
        (folder / str(rank)).write_text(f"{time.monotonic() - start} {error.__cause__ is not None} {error}")
    os._exit(1)


def _launch(folder, shape, reporting, *job):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tpcompile", "torch._inductor.compile_fx", "pytest"])
    ranks = [context.Process(target=_job, args=(rank, shape, folder, *job)) for rank in range(math.prod(shape))]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(2 * TIMEOUT.seconds)
        process.kill()
    return [(folder / str(rank)).read_text().split(" ", 2) for rank in range(reporting)]


def _last_rank_fails(mesh, folder, backend, fault):
    fails = dist.get_rank() == dist.get_world_size() - 1
    model = torch.nn.Sequential(plain.gated(), plain.mlp(torch.nn.ReLU()))
    tpcompile.parallelize(model, mesh, backend=backend, same_path=fault == "branch")
    x = plain.batch()["x"].requires_grad_()
    for _ in range(2):
        model(x).sum().backward()
    yield
    if fails and fault == "branch":
        model[1](x)
    with mock.patch.object(flat.Block, "slices", _die if fails and fault == "forward" else flat.Block.slices):
        loss = model(x).sum()
    if fails and fault in ("backward", "raise"):
        loss.register_hook(_die if fault == "backward" else _raise)
    loss.backward()
    with mock.patch.object(filesystem, "_write_item", _die if fails else filesystem._write_item):
        tpcompile.save(folder / "checkpoint", model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "backend", "fault"),
    [(BOTH, "eager", fault) for fault in ("forward", "backward", "save", "raise")]
    + [pytest.param(parity.TP2, "inductor", fault, marks=pytest.mark.wide) for fault in ("forward", "backward")],
    ids=mesh_id,
)
def test_the_others_end_and_name_the_axis(tmp_path, shape, backend, fault):
    reports = _launch(tmp_path, shape, math.prod(shape) - 1, _last_rank_fails, tmp_path, backend, fault)
    for seconds, has_cause, message in reports:
        assert float(seconds) < TIMEOUT.seconds and has_cause == "True"
        assert "tensor axis" in message or "data axis" in message
    if shape == parity.TP2:
        assert "tensor axis" in reports[0][2]
    elif fault == "save":
        assert "tensor axis" in reports[2][2] and "data axis" in reports[1][2]
        assert not (tmp_path / "checkpoint" / ".metadata").exists()


def _a_stage_dies(mesh):
    model = tpcompile.parallelize(plain.LanguageModel(), mesh, backend="eager")
    x = plain.text_batch()["x"]
    for _ in range(2):
        model(x).sum().backward()
    yield
    with mock.patch.object(Mail, "send", _die if dist.get_rank() == 1 else Mail.send):
        model(x).sum().backward()


@pytest.mark.slow
def test_the_other_stages_end_when_one_is_killed(tmp_path):
    [(seconds, _, message)] = _launch(tmp_path, parity.PP2, 1, _a_stage_dies)
    assert float(seconds) < TIMEOUT.seconds and "pipeline axis" in message


def _a_stage_goes_on_after_an_error(mesh):
    model = tpcompile.parallelize(plain.LanguageModel(), mesh, backend="eager")
    x = plain.text_batch()["x"]
    for _ in range(2):
        model(x).sum().backward()
    yield
    with mock.patch.object(Mail, "send", _raise if dist.get_rank() == 1 else Mail.send), contextlib.suppress(KeyError):
        model(x).sum().backward()
    model(x)


@pytest.mark.wide
def test_a_stage_that_has_left_a_call_alone_cannot_start_another(tmp_path):
    first, second = _launch(tmp_path, parity.PP2, 2, _a_stage_goes_on_after_an_error)
    assert "pipeline axis" in first[2] and "still wait in a call that raised KeyError" in second[2]


def test_dp_rank_that_runs_a_block_of_another_size(tmp_path):
    """Left to itself, gloo would abort one of the processes."""
    reports = _launch(tmp_path, DP2, 2, _last_rank_fails, tmp_path, "eager", "branch")
    for seconds, _, message in reports:
        assert float(seconds) < TIMEOUT.seconds and "data axis" in message and "a different block" in message
        assert "gathers 0." in message and "gathers 1." in message


def _first_rank_goes_alone(mesh, folder, alone, before):
    def forward(m, batch):
        logits = m.body(batch["x"])
        return F.cross_entropy(logits.flatten(0, 1), batch["y"].flatten()), logits

    model = tpcompile.parallelize(plain.Function(forward, body=plain.LanguageModel()), mesh, backend="eager")
    deeds = {"reads": lambda logits: logits.mean(), "saves": lambda logits: tpcompile.save(folder / "saved", model)}

    def step(goes):
        loss, logits = model(own_rows(plain.text_batch(), mesh))
        rest = {"backward": loss.backward, "clipping": lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 1)}
        for name, work in (*rest.items(), ("a call", lambda: None)):
            if goes and name == before:
                deeds[alone](logits)
            work()

    with mock.patch.object(collectives, "_is_gloo", lambda tensor, axis: False):  # as on NCCL, which enters few
        for _ in range(3):
            step(goes=True)
        yield
        for _ in range(2):
            step(goes=dist.get_rank() == 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "alone", "before", "other"),
    [
        (parity.TP2, "reads", "backward", "runs backward"),
        (parity.CP2, "reads", "clipping", "works on weights"),
        (DP2, "reads", "backward", "(gathers|averages|runs)"),
        (DP2, "reads", "a call", "(calls|starts)"),
        (parity.TP2, "saves", "a call", "calls Function"),
    ],
    ids=mesh_id,
)
def test_rank_that_reads_logits_or_saves_alone_ends_the_job_at_once(tmp_path, shape, alone, before, other):
    """The rank that comes second names both. The first may learn of it only when that one exits."""
    seconds, _, messages = zip(
        *_launch(tmp_path, shape, 2, _first_rank_goes_alone, tmp_path, alone, before), strict=True
    )
    first = "rank 0 reads logits" if alone == "reads" else "rank 0 works on weights"
    assert max(map(float, seconds)) < TIMEOUT.seconds
    assert any(first in message and re.search(f"rank 1 {other}", message) for message in messages), messages


def _first_rank_reads_a_split_output(mesh, name):
    model = tpcompile.parallelize(zoo.build("llama", layers=1), mesh, backend="eager")

    def call(reads):
        output = model(zoo.batch()["input_ids"], use_cache=True)
        if reads:
            {"logits": output.logits, "cache": output.past_key_values.layers[0].keys}[name].tolist()

    for _ in range(3):
        call(reads=True)
    yield
    for _ in range(2):
        call(reads=dist.get_rank() == 0)


@pytest.mark.parametrize("name", wide(["logits", "cache"], but=["cache"]))
def test_rank_that_reads_a_split_output_alone_ends_the_job_at_once(tmp_path, name):
    seconds, _, messages = zip(*_launch(tmp_path, parity.TP2, 2, _first_rank_reads_a_split_output, name), strict=True)
    assert max(map(float, seconds)) < TIMEOUT.seconds
    assert any("rank 0 reads logits or a KV cache" in each and "rank 1 calls Llama" in each for each in messages)


def _trace_fails_on_one_rank(mesh):
    def forward(m, x):
        if m.logs:
            m.largest = x.numpy().max()  # fake tensors cannot do this
        return m.mlp(x)

    dense, model = pair(lambda: plain.WithLoss(plain.Function(forward, mlp=plain.gated(), logs=False)), mesh)
    model.body.logs = dist.get_rank() == 0
    with warnings.catch_warnings(action="ignore"):
        parity.compare_step(mesh, dense, model, plain.batch())


def test_first_trace_that_fails_on_one_rank_leaves_none_waiting(ranks):
    ranks.run(_trace_fails_on_one_rank, DP2)


def _generating_on_part_of_the_job(mesh):
    """The pool's other two ranks are idle, and the dp ranks stop after different numbers of tokens."""
    dense, model = pair(lambda: zoo.build("llama", layers=1).eval(), mesh)
    ids = own_rows(zoo.batch(), mesh)["input_ids"][:1]
    options = {"max_new_tokens": 2 + dist.get_rank(), "do_sample": False}
    assert torch.equal(model.generate(ids, **options), dense.generate(ids, **options))


def test_generate_waits_for_no_rank_outside_the_mesh(ranks):
    ranks.run(_generating_on_part_of_the_job, DP2)


def _folder_on_one_rank_only(mesh, folder):
    if dist.get_rank() == 0:
        zoo.build("llama", layers=1).save_pretrained(folder / "0")
    with pytest.raises(Exception, match=re.escape(str(folder / "1"))):
        tpcompile.from_pretrained(folder / str(dist.get_rank()), mesh)


def test_from_pretrained_that_fails_on_one_rank_fails_on_all(ranks, tmp_path):
    ranks.run(_folder_on_one_rank_only, DP2, tmp_path)


def _one_rank_stays_away(mesh):
    """It is alive, so only the time-out can tell."""
    tpcompile.explain(plain.gated(), example_inputs=(plain.batch()["x"],))  # imports take longer than the time-out
    dist.barrier()
    mesh = tpcompile.init_mesh(2, 2, timeout=timedelta(seconds=5))
    model = tpcompile.parallelize(plain.gated(), mesh, backend="eager", example_inputs=(plain.batch()["x"],))
    if dist.get_rank() < 3:
        with pytest.raises(tpcompile.CollectiveError, match=f"{'tensor' if dist.get_rank() == 2 else 'data'} axis"):
            model(plain.batch()["x"])
    dist.barrier()


def test_time_out(ranks):
    ranks.run(_one_rank_stays_away, BOTH)


def _first_rank_reads_before_a_barrier(mesh):
    """The others wait on the default group. Were it also that of tp, gloo would pair the two and abort."""
    mesh = tpcompile.init_mesh(tp=4)
    logits = tpcompile.parallelize(plain.LanguageModel(), mesh, backend="eager")(plain.text_batch()["x"])
    dist.barrier()
    if dist.get_rank() == 0:
        set_timeout(timedelta(seconds=1), mesh.get_group("tp"))
        with pytest.raises(tpcompile.CollectiveError, match="while this rank reads logits"):
            logits.tolist()
    dist.barrier()


def test_time_out_in_a_read_says_that_all_ranks_must_read(ranks):
    ranks.run(_first_rank_reads_before_a_barrier, BOTH)


def _inherited_time_out(mesh):
    groups = tpcompile.init_mesh(2, 2).get_all_groups()
    return {group._get_backend(torch.device("cpu")).options._timeout for group in groups}


def test_mesh_takes_the_time_out_of_the_users_process_group(ranks):
    assert ranks.run(_inherited_time_out, BOTH) == [{timedelta(seconds=TIMEOUT_S)}] * 4


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), torch.OutOfMemoryError),
        (torch.AcceleratorError("CUDA error: an illegal memory access"), torch.AcceleratorError),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), RuntimeError),
        (dist.DistBackendError("NCCL error: unhandled CUDA error"), tpcompile.CollectiveError),
        (RuntimeError("Connection closed by peer"), tpcompile.CollectiveError),
    ],
)
def test_device_errors_in_a_collective_keep_their_class(error, raised):
    with pytest.raises(RuntimeError) as caught, collectives.on_axis(Axis("dp", 2)):
        raise error
    assert caught.type is raised


def test_errors_survive_pickling():
    for error in tpcompile.MismatchError("layer", "differs"), tpcompile.CollectiveError(Axis("tp", 2), "timed out"):
        error.add_note("in step 3")
        twin = pickle.loads(pickle.dumps(error))
        assert (type(twin), str(twin), vars(twin)) == (type(error), str(error), vars(error))


def _replica_on_another_branch(mesh):
    layers = torch.nn.ModuleList([plain.gated(), plain.gated()])
    _, model = pair(
        lambda: plain.Function(lambda m, x: m.layers[m.which](x), layers=layers, which=dist.get_rank()), mesh
    )
    with pytest.raises(tpcompile.CollectiveError, match=r"data axis \(dp_replicate.*different block"):
        model(plain.batch()["x"]).sum().backward()


def test_replica_on_another_branch(ranks):
    ranks.run(_replica_on_another_branch, (2, 1, 1))


def _backward_through_another_head(mesh):
    def build():
        heads = torch.nn.ModuleList(torch.nn.Linear(plain.WIDTH, 3) for _ in range(2))
        return plain.Function(lambda m, x: [head(x) for head in m.heads], heads=heads)

    rank, x = dist.get_rank(), plain.batch()["x"]
    _, model = pair(build, mesh, keep_weights=True)  # so that no gather in backward gives it away
    whole = torch.compile(build(), backend="tpcompile_eager", options={"mesh": mesh})

    def deferred():
        with tpcompile.no_sync(model):
            model(x)[rank].sum().backward()
        model.heads[rank].weight.grad.norm()

    def uncompiled():
        outputs = [x @ head.weight.mul(1).T for head in model.heads]
        outputs[rank].sum().backward()

    for step in (
        lambda: model(x)[rank].sum().backward(),
        lambda: whole(x)[rank].sum().backward(),
        lambda: model.heads[rank].weight.full_tensor(),
        uncompiled,
        deferred,
    ):
        with pytest.raises(tpcompile.CollectiveError, match=rf"data axis.*different block.*heads\.{rank}"):
            step()


def test_dp_ranks_never_mix_two_weights_of_one_size(ranks):
    ranks.run(_backward_through_another_head, DP2)


def _collectives_in_order(mesh):
    """The pool gives each rank another hash seed."""
    _, model = pair(plain.LanguageModel, mesh)
    for length in (11, 11 + 2 * mesh["dp"].get_local_rank()):
        batch = plain.text_batch(tokens=length)
        model(**batch).backward()
    return os.environ["PYTHONHASHSEED"], [
        kind for kind, _ in parity.measure(lambda: model(**batch).backward()).collectives
    ]


@pytest.mark.wide
def test_lengths_and_hash_seeds_do_not_change_the_order(ranks):
    seeds, orders = zip(*ranks.run(_collectives_in_order, BOTH), strict=True)
    assert len(set(seeds)) == 4 and len(orders[0]) > 10 and all(order == orders[0] for order in orders)


def _long_run(mesh):
    _, model = pair(plain.LanguageModel, mesh)
    optimizer, marks = torch.optim.AdamW(model.parameters(), fused=True), {}
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.5, 500)
    for step in range(1, 501):
        length = 3 + (step * 7 + mesh["dp"].get_local_rank() * step) % 40
        model(**own_rows(plain.text_batch(step, tokens=length), mesh)).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step in (100, 500):
            while gc.collect():  # what earlier tests left goes in several rounds
                pass
            objects = gc.get_objects()
            tensors = sum(issubclass(type(each), torch.Tensor) for each in objects)
            marks[step] = counters["stats"]["unique_graphs"], tensors, len(objects)
            del objects
    graphs, tensors, objects = (late - early for late, early in zip(marks[500], marks[100], strict=True))
    assert graphs == 0 and tensors <= 0 and objects < 400, marks  # not one object for each step
    assert schedule.get_last_lr() == pytest.approx([5e-4])


@pytest.mark.parametrize("shape", [DP2, BOTH], ids=mesh_id)
@pytest.mark.wide
def test_500_steps_with_changing_lengths_level_off(ranks, shape):
    ranks.run(_long_run, shape)


def test_message_for_a_device_assert_is_as_short_as_cuda_demands():
    with mock.patch.object(identifiers, "assert_async") as check:
        identifiers.Checks(Axis("dp", 2), at_once=True).averaged(torch.empty(99, device="meta"), ("long_name." * 20,))
    message = check.call_args.args[1]
    assert len(message.encode()) < 255 and "data axis" in message and "different block" in message


def test_failure_in_compiled_code_names_the_axes_of_the_peers():
    def failure(*axes):
        with pytest.raises(tpcompile.CollectiveError) as caught, collectives.among_other_work(Axes(*axes)):
            raise RuntimeError("gloo: connection closed by peer")
        return str(caught.value)

    assert "on the context axis (cp, rank 1 of 2) failed" in failure(Axis("cp", 2, 1))
    assert "tensor axis (tp, rank 0 of 4) or the context axis (cp" in failure(Axis("tp", 4), Axis("cp", 2, 1))
