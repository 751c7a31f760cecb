"""Asynchrony, stream order, capture and [collective-mismatch]."""

import contextlib
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from collective_checks import data, empty, everyones, same

from npusim.check.findings import FindingError
from npusim.distributed import operation


def finding(tag, *phrases):
    return pytest.raises(FindingError, match=rf"(?s)^\[{tag}\].*" + ".*".join(phrases))


def impatient():
    """wait() returns at once, as it does when a rank is very late."""
    return mock.patch.object(operation, "_PATIENCE_SECONDS", 0)


@contextlib.contextmanager
def rank_0_first(rank, name):
    """The other ranks enter only once rank 0 has left, so it must not have waited for them."""
    store = dist.distributed_c10d._get_default_store()
    if rank:
        store.wait([name])
    with contextlib.nullcontext() if rank else impatient():
        yield
    store.set(name, "")


def check_calls_do_not_block(rank, size):
    x, y = data(rank, 4).npu(), data(rank, 2).npu()
    with rank_0_first(rank, "issue"):
        works = [dist.all_reduce(x, async_op=True)]
        if rank < 2:
            works.append(dist.isend(y, 0) if rank else dist.irecv(y, 1))
        assert rank or not any(work.is_completed() for work in works)
    for work in works:
        work.wait()
    same(x, sum(everyones(size, 4)))
    same(y, data(rank or 1, 2))
    assert all(work.is_completed() for work in works)


def check_work_queues_behind_a_late_rank(rank, size):
    x = data(rank, 4).npu()
    with rank_0_first(rank, "queue"):
        dist.all_reduce(x)
        y = x * 2
        dist.all_reduce(y)
    same(y, sum(everyones(size, 4)) * 2 * size)


def check_futures(rank, size):
    future = dist.all_reduce(data(rank, 4).npu(), async_op=True).get_future()
    same(future.then(lambda done: done.value()[0] + 1).wait(), sum(everyones(size, 4)) + 1)


def check_use_before_wait_is_a_race(rank, size):
    x, whole = data(rank, 4).npu(), empty(size, 4)
    work = dist.all_reduce(x, async_op=True)
    with finding("stream-race", "all_reduce"):
        x.sum()
    work.wait()
    work = dist.all_gather_into_tensor(whole, x, async_op=True)
    x.sum()
    with finding("stream-race", "all_gather", r"order_checks.py:\d+\s+work = dist.all_gather"):
        x.zero_()
    work.wait()
    if rank < 2:
        work = dist.irecv(x, 1) if rank == 0 else dist.isend(x, 0)
        with finding("stream-race"):
            x.add_(1)
        work.wait()


def check_a_side_stream_must_wait_too(rank, size):
    x, side = data(rank, 4).npu(), torch.npu.Stream()
    work = dist.all_reduce(x, async_op=True)
    with torch.npu.stream(side):
        work.wait()
        same(x, sum(everyones(size, 4)))
    dist.all_reduce(x)
    with torch.npu.stream(side), finding("stream-race"):
        x.sum()


def check_capture(rank, size):
    x, whole, passed = data(rank, 4).npu(), empty(size, 4), empty(4)
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        y = x * 2
        dist.all_reduce(y)
        works = [dist.all_gather_into_tensor(whole, x, async_op=True)]
        works += [dist.irecv(passed, (rank - 1) % size), dist.isend(x, (rank + 1) % size)]
        for work in works:
            work.wait()
        z = y + whole
    for step in range(3):
        x.copy_(data(rank, 4) + step)
        graph.replay()
        parts = torch.stack(everyones(size, 4)) + step
        same([z, passed], [parts.sum(0) * 2 + parts, parts[rank - 1]])


def check_mismatches(rank, size):
    x, odd = torch.ones(4, device="npu"), rank == size - 1
    here = r"order_checks.py:\d+"
    lines = ("rank 0: all_reduce", here, r"all_reduce\(x\)", f"rank {size - 1}: broadcast", here)
    with finding("collective-mismatch", "operation", *lines):
        if odd:
            dist.broadcast(x, 0)
        else:
            dist.all_reduce(x)
    with finding("collective-mismatch", "dtype", "float32", "float16"):
        dist.all_reduce(x.half() if odd else x)
    with finding("collective-mismatch", "size", r"\[4\]", r"\[3\]"):
        dist.all_reduce(x[:3] if odd else x)
    with finding("collective-mismatch", "reduction"):
        dist.all_reduce(x, dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM)
    with finding("collective-mismatch", "root"):
        dist.broadcast(x, rank)
    with finding("collective-mismatch", "operation", "barrier"):
        dist.barrier() if odd else dist.all_reduce(x)
    with finding("collective-mismatch", f"rank {size - 1} sends 2 elements to rank 0"):
        rows = 2 if odd else 1
        dist.all_to_all_single(empty(size), empty(size * rows), [1] * size, [rows] * size)
    if rank < 2:
        with finding("collective-mismatch", "size", "send", "recv"):
            dist.recv(x[:3], 0) if rank else dist.send(x, 1)
    dist.all_reduce(x)
    assert x.tolist() == [size] * 4


def check_a_late_mismatch_is_raised_once(rank, size):
    x = torch.ones(4 + rank, device="npu")
    with finding("collective-mismatch"):
        with rank_0_first(rank, "late"):
            dist.all_reduce(x)
        x.cpu()
    torch.npu.synchronize()
    dist.all_reduce(x, async_op=True)
    with finding("collective-mismatch"):
        torch.npu.synchronize()
    work = dist.all_reduce(x, async_op=True)
    while not work.is_completed():
        time.sleep(0.01)
    with finding("collective-mismatch"):
        work.wait()
    with finding("collective-mismatch"):
        dist.all_reduce(x, async_op=True).get_future().wait()
        x.cpu()


def check_a_mismatch_in_a_graph(rank, size):
    x, graph = torch.ones(4 + rank, device="npu"), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        dist.all_reduce(x)
    with finding("collective-mismatch", "size"):
        graph.replay()
        torch.npu.synchronize()


def check_two_ranks_on_one_device(rank, size):
    with finding("collective-mismatch", "Ranks 0 and 1 use the same device, npu:0", "set_device"):
        dist.all_reduce(torch.ones(1, device="npu:0"), group=dist.new_group())


def check_groups_that_share_a_buffer_run_in_order(rank, size):
    from torch_npu._C._distributed_c10d import ProcessGroupHCCL

    options = ProcessGroupHCCL.Options()
    options.hccl_config = {"hccl_buffer_name": "shared"}
    first, second = (dist.new_group(pg_options=options) for _ in range(2))
    x = torch.ones(3, device="npu")
    dist.all_reduce(x, group=first, async_op=True)
    dist.all_reduce(x, group=second, async_op=True).wait()
    assert x.tolist() == [size * size] * 3
