"""What a rank sends, asks and opens, counted at 8, 128 and 1,024 ranks."""

import collections
import contextlib
import math
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import parity
import plain_models as plain
import psutil
import pytest
import torch
import torch.distributed as dist
import zoo
from parity import BOTH, DP2, TP2, mesh_id, own_rows
from ranks import wide
from torch.testing._internal.distributed.fake_pg import FakeStore

import tpcompile
from tpcompile.checkpoint import gathering, pickles
from tpcompile.compat import distributed as compat
from tpcompile.distributed import Axes, Axis, collectives, ledger, links
from tpcompile.distributed.hosts import Hosts

SIZES = [8, 128, 1024]
TIMEOUT = timedelta(seconds=120)


class _Wire:
    """A `Link` in memory. Its messages carry their depth: how many have had to arrive before, one after the other."""

    def __init__(self, job, rank, other):
        self.job, self.rank = job, rank
        self.inbox, self.outbox = job.queues[other, rank], job.queues[rank, other]

    def send(self, message, timeout):
        self.job.sent[self.rank].append(len(links.pickle.dumps(message)))
        self.outbox.put((self.job.depths[self.rank] + 1, message))

    def receive(self, timeout):
        depth, message = self.inbox.get(timeout=timeout.seconds)
        self.job.depths[self.rank] = max(self.job.depths[self.rank], depth)
        return message

    def has_message(self):
        return not self.inbox.empty()

    def flush(self, timeout):
        pass


class _Job:
    """Ranks as threads, with the product's tree, ledgers and exchanges."""

    def __init__(self, size):
        self.size, self.queues = size, collections.defaultdict(queue.SimpleQueue)
        self.sent, self.depths = [[] for _ in range(size)], [0] * size
        self.ledgers = [self._ledger(rank) for rank in range(size)]

    def _ledger(self, rank):
        with (
            mock.patch.multiple(ledger, store_of=lambda _: dist.HashStore(), timeout_of=lambda _: TIMEOUT),
            mock.patch.multiple(
                links, meet=mock.DEFAULT, Link=lambda store, _, other, timeout: _Wire(self, rank, other)
            ),
        ):
            return ledger.Ledger(mock.Mock(rank=lambda: rank, size=lambda: self.size))

    def run(self, work):
        def on_rank(rank):
            try:
                return work(Axes(Axis("dp", self.size, rank)))
            except tpcompile.CollectiveError as error:
                return str(error)

        own_ledger = mock.patch.object(collectives, "ledger_of", lambda axis, *_, **__: self.ledgers[axis.rank])
        with own_ledger, ThreadPoolExecutor(self.size) as threads:
            return list(threads.map(on_rank, range(self.size)))


@pytest.mark.parametrize("size", SIZES)
def test_exchange_has_three_small_messages_for_a_rank_and_logarithmic_depth(size):
    job = _Job(size)
    found = job.run(lambda axes: Hosts(axes).distinct("odd" if axes.rank in (5, size - 1) else "usual"))
    assert found == [{0: "usual", 5: "odd"}] * size
    assert max(map(len, job.sent)) == 3 and max(map(max, job.sent)) < 300
    assert max(job.depths) == 2 * math.log2(size)


@pytest.mark.parametrize("size", [2, 3, 6, 128])
def test_gather_for_the_first_rank_sends_nothing_back(size):
    job = _Job(size)
    found = job.run(lambda axes: Hosts(axes).gather(f"{axes.rank:1000}", is_for_first=True))
    assert found == [[f"{rank:1000}" for rank in range(size)], *[[]] * (size - 1)]
    assert max(job.sent[0]) < 300
    assert job.run(lambda axes: Hosts(axes).gather(-axes.rank)) == [[-rank for rank in range(size)]] * size


@pytest.mark.parametrize("odd", [0, 1, 100, 127])
def test_one_rank_that_starts_something_else_stops_all(odd):
    def work(axes):
        if axes.rank == odd:
            collectives.announce("backward", axes.dp, "runs backward")
        return Hosts(axes).distinct(None, "starts a graph")

    for message in _Job(128).run(work):
        assert f"rank {odd} runs backward" in message and "starts a graph" in message


def test_no_rank_follows_into_a_collective_of_another_size():
    def work(axes):
        collectives.announce(f"gather:{axes.rank == 9}", axes.dp, "gathers", follows=True)

    errors = _Job(128).run(work)
    assert all("different block" in errors[rank] for rank in (9, 19, 20, 39, 80))  # it, and those below it


def _sockets():
    return sum(each.status == psutil.CONN_ESTABLISHED for each in psutil.Process().net_connections("tcp"))


@pytest.mark.parametrize("size", wide([8, 128], but=[8]))
def test_real_links_have_three_sockets_at_most(size):
    store, before = dist.HashStore(), _sockets()
    compat._gloo_devices()  # ranks that are threads would race for it

    def on_rank(rank):
        above, below = links.open_links(store, rank, size, TIMEOUT)
        for link in above:
            link.send("x" * 2000 * (rank % 2), TIMEOUT)
        assert [len(link.receive(TIMEOUT)) for link in below] == [2000, 0][: len(below)]
        return above + below

    with ThreadPoolExecutor(size) as threads:
        every = list(threads.map(on_rank, range(size)))
    assert max(map(len, every)) == 3 and _sockets() - before == 2 * (size - 1)


def _on_fake_ranks(size, folder):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    try:
        model = tpcompile.parallelize(plain.gated(), tpcompile.init_mesh(dp=size // 2), backend="eager")
        with mock.patch.object(dist, "reduce", wraps=dist.reduce) as reduce:
            tpcompile.export(folder, model)
        return reduce.call_count / len(model.state_dict())
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("size", SIZES)
def test_exported_tensor_takes_one_collective_for_each_axis(size, tmp_path):
    assert 1 <= _on_fake_ranks(size, tmp_path) <= 2


def _in_chunks(mesh):
    dense, model = parity.pair(plain.LanguageModel, mesh)
    with torch.no_grad():
        for each in (*dense.parameters(), *model.parameters()):
            each.clamp_(min=0).neg_()  # a sum of numbers would turn -0.0 into 0.0
    axes = tpcompile.distributed.mesh.axes_of(mesh)
    with mock.patch.object(gathering, "_CHUNK_BYTES", 68):
        whole = [gathering.dense_on_first(each, axes) for each in model.parameters()]
    for ours, theirs in zip(whole, dense.parameters(), strict=True) if axes.rank == 0 else ():
        assert torch.equal(ours.view(torch.int32), theirs.view(torch.int32))


def test_chunks_of_an_export_keep_every_bit(ranks):
    ranks.run(_in_chunks, BOTH)


class _CountingStore(dist.Store):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.requests, self.lock = inner, 0, threading.Lock()


def _counted(name):
    def request(self, *given):
        with self.lock:
            self.requests += 1
        return getattr(self.inner, name)(*given)

    return request


for _name in ("set", "get", "add", "wait", "check", "compare_set", "delete_key", "num_keys"):
    setattr(_CountingStore, _name, _counted(_name))


@contextlib.contextmanager
def _counting_requests():
    """The groups that are made in this block use a store that counts."""
    c10d = dist.distributed_c10d
    backend, store = c10d._world.pg_map[dist.group.WORLD]
    counting = _CountingStore(store)
    with mock.patch.dict(c10d._world.pg_map, {dist.group.WORLD: (backend, counting)}):
        made = tpcompile.init_mesh(2, 2)
        kept = dict(c10d._world.pg_map)
    c10d._world.pg_map.update({group: value for group, value in kept.items() if group is not dist.group.WORLD})
    try:
        yield made, counting
    finally:
        for group in made.get_all_groups():
            dist.destroy_process_group(group)


def _requests(_, folder):
    with _counting_requests() as (mesh, store):
        model = tpcompile.parallelize(zoo.build("llama", layers=1).train(), mesh, backend="eager")
        optimizer, counts = torch.optim.AdamW(model.parameters()), []
        for _ in range(4):
            model(**own_rows(zoo.batch(), mesh), use_cache=False).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            tpcompile.save(folder, model, optimizer, wait=False).result()
            tpcompile.export(folder / "export", model)
            counts.append(store.requests)
        with mock.patch.object(pickles, "index_from", wraps=pickles.index_from) as unpickled:
            tpcompile.load(folder, model, optimizer)
        return counts[0] > 0, store.requests - counts[0], unpickled.call_count


def test_steps_saves_and_loads_make_no_request_to_the_store(ranks, tmp_path):
    assert ranks.run(_requests, BOTH, tmp_path) == [(True, 0, 1)] * 4


def _exchanges_of_a_step(mesh, dropout):
    model = zoo.build("llama", layers=1, attention_dropout=dropout).train()
    optimizer = torch.optim.AdamW(tpcompile.parallelize(model, mesh, backend="eager").parameters())
    for _ in range(3):
        with parity.exchanges() as exchange:
            model(**own_rows(zoo.batch(), mesh), use_cache=False).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    axes = tpcompile.distributed.mesh.axes_of(mesh)
    names = {collectives.ledger_of(axis): axis.name for axis in axes}
    return [names[call.args[0]] for call in exchange.call_args_list]


@pytest.mark.parametrize(
    ("shape", "dropout", "expected"),
    [(BOTH, 0.0, ["dp"]), (BOTH, 0.1, ["tp", "dp"])]
    + [pytest.param(*case, marks=pytest.mark.wide) for case in ((TP2, 0.0, []), (DP2, 0.1, ["dp"]))],
    ids=mesh_id,
)
def test_steady_step_crosses_each_axis_once_at_most(ranks, shape, dropout, expected):
    assert ranks.run(_exchanges_of_a_step, shape, dropout)[0] == expected
