"""Each collective against a computation that every rank does for itself."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
import torch_npu
from torch.distributed import ReduceOp
from torch.distributed.device_mesh import init_device_mesh

REDUCIBLE = [torch.int8, torch.int16, torch.int32, torch.int64]
REDUCIBLE += [torch.float16, torch.bfloat16, torch.float32]
MOVABLE = [*REDUCIBLE, torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64]
COMBINE = {"SUM": torch.add, "PRODUCT": torch.mul, "MIN": torch.minimum, "MAX": torch.maximum}


def data(rank, *shape, dtype=torch.float32):
    """Small integers, so that every dtype and every order of summation gives the same result."""
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(0, 5, shape, generator=generator).to(dtype)


def everyones(size, *shape, dtype=torch.float32):
    return [data(rank, *shape, dtype=dtype) for rank in range(size)]


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="npu")


def same(actual, expected):
    if isinstance(actual, torch.Tensor):
        actual, expected = [actual], [expected]
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.device.type, ours.dtype, ours.shape) == ("npu", theirs.dtype, theirs.shape)
        assert ours.cpu().tolist() == theirs.tolist()


def check_backend(rank, size):
    assert dist.get_backend() == "hccl" == dist.Backend.HCCL
    assert dist.get_default_backend_for_device("npu") == "hccl"
    assert dist.is_hccl_available() and dist.is_backend_available("hccl")
    before = dist.group.WORLD._get_sequence_number_for_group()
    dist.barrier(device_ids=[rank])
    assert dist.group.WORLD._get_sequence_number_for_group() == before + 1


def check_all_reduce(rank, size):
    # A small operand travels with the call's header, and a larger one after it.
    for dtype, rows in itertools.product(REDUCIBLE, (3, 200)):
        for name, combine in COMBINE.items():
            x = data(rank, rows, 5, dtype=dtype).npu()
            dist.all_reduce(x, getattr(ReduceOp, name))
            same(x, functools.reduce(combine, everyones(size, rows, 5, dtype=dtype)))
    for dtype in (torch.bool, torch.uint8):
        x = data(rank, 9, dtype=dtype).npu()
        dist.all_reduce(x)
        same(x, functools.reduce(torch.add, everyones(size, 9, dtype=dtype)))
    for shape in [(), (0,), (300_001,)]:
        x = data(rank, *shape).npu()
        dist.all_reduce(x, ReduceOp.AVG)
        same(x, sum(everyones(size, *shape)) / size)
    x = data(rank, 4).npu()
    dist.all_reduce(x, torch_npu.distributed._make_hccl_premul_sum(rank + 0.5))
    same(x, sum(part * (index + 0.5) for index, part in enumerate(everyones(size, 4))))


def check_views_and_modes(rank, size):
    x = data(rank, 4, 3).npu()
    dist.all_reduce(x[1:3])
    expected = data(rank, 4, 3)
    expected[1:3] = sum(everyones(size, 4, 3))[1:3]
    same(x, expected)
    with torch.inference_mode():
        x = data(rank, 4).npu()
        dist.all_reduce(x, ReduceOp.AVG)
    same(x, sum(everyones(size, 4)) / size)
    weight = torch.nn.Parameter(data(rank, 4).npu())
    dist.broadcast(weight, 0)
    same(weight, data(0, 4))


def check_reduce(rank, size):
    x = data(rank, 7).npu()
    dist.reduce(x, size - 1, ReduceOp.MAX)
    same(x, torch.stack(everyones(size, 7)).amax(0) if rank == size - 1 else data(rank, 7))


def check_broadcast(rank, size):
    for dtype in MOVABLE:
        x = data(rank, 2, 3, dtype=dtype).npu()
        dist.broadcast(x, 1)
        same(x, data(1, 2, 3, dtype=dtype))


def check_all_gather(rank, size):
    parts = [empty(3, 2).t() for _ in range(size)]
    dist.all_gather(parts, data(rank, 2, 3).npu())
    same(parts, everyones(size, 2, 3))
    uneven = [empty(other, 2) for other in range(size)]
    dist.all_gather(uneven, data(rank, rank, 2).npu())
    same(uneven, [data(other, other, 2) for other in range(size)])
    whole = empty(size, 5, dtype=torch.bfloat16)
    whole[rank] = data(rank, 5).npu()
    dist.all_gather_into_tensor(whole, whole[rank])
    same(whole, torch.stack(everyones(size, 5, dtype=torch.bfloat16)))


def check_gather_and_scatter(rank, size):
    parts = [empty(other + 1) for other in range(size)]
    if rank == 1:
        with pytest.warns(UserWarning, match="Implemented with allgather instead"):
            dist.gather(data(rank, rank + 1).npu(), parts, dst=1)
        same(parts, [data(other, other + 1) for other in range(size)])
    else:
        dist.gather(data(rank, rank + 1).npu(), dst=1)
    mine = empty(4)
    dist.scatter(mine, [part.npu() for part in everyones(size, 4)] if rank == 1 else None, src=1)
    same(mine, data(rank, 4))


def check_reduce_scatter(rank, size):
    for dtype in REDUCIBLE:
        for name, combine in COMBINE.items():
            mine, whole = empty(4, dtype=dtype), data(rank, size, 4, dtype=dtype).npu()
            dist.reduce_scatter_tensor(mine, whole, getattr(ReduceOp, name))
            same(mine, functools.reduce(combine, everyones(size, size, 4, dtype=dtype))[rank])
            same(whole, data(rank, size, 4, dtype=dtype))
    whole = data(rank, size, 4).npu()
    dist.reduce_scatter_tensor(whole[rank], whole, ReduceOp.AVG)
    same(whole[rank], sum(everyones(size, size, 4))[rank] / size)
    mine = empty(rank + 1)
    dist.reduce_scatter(mine, [data(rank, other + 1).npu() for other in range(size)])
    same(mine, sum(everyones(size, rank + 1)))
    if torch.__version__ >= "2.13":  # A list that is too short is padded with zeros.
        mine = empty(4)
        dist.reduce_scatter(mine, [data(rank, 4).npu()])
        same(mine, sum(everyones(size, 4)) * (rank == 0))


def check_uneven_tensors(rank, size):
    rows = [other + 1 for other in range(size)]
    whole, mine = empty(sum(rows), 2), empty(rows[rank], 2)
    torch_npu.distributed.all_gather_into_tensor_uneven(whole, data(rank, rank + 1, 2).npu(), rows)
    expected = [data(other, other + 1, 2) for other in range(size)]
    same(whole, torch.cat(expected))
    torch_npu.distributed.reduce_scatter_tensor_uneven(mine, whole, rows)
    same(mine, expected[rank] * size)


def check_all_to_all(rank, size):
    x = data(rank, size, 3).npu()
    dist.all_to_all_single(x, x)
    same(x, torch.stack([each[rank] for each in everyones(size, size, 3)]))

    def piece(source, target):
        return data(source * size + target, (source + 2 * target) % 3, 2)

    sent = [piece(rank, other).npu() for other in range(size)]
    expected = [piece(other, rank) for other in range(size)]
    whole = empty(sum(map(len, expected)), 2)
    dist.all_to_all_single(whole, torch.cat(sent), list(map(len, expected)), list(map(len, sent)))
    same(whole, torch.cat(expected))
    parts = [empty(*part.shape) for part in expected]
    dist.all_to_all(parts, sent)
    same(parts, expected)


def check_coalesced(rank, size):
    tensors = [data(rank, n).npu() for n in (2, 3)]
    with dist._coalescing_manager():
        for tensor in tensors:
            dist.all_reduce(tensor)
    totals = [sum(everyones(size, n)) for n in (2, 3)]
    same(tensors, totals)
    wholes = [empty(size * n) for n in (2, 3)]
    with dist._coalescing_manager(device=torch.device("npu", rank), async_ops=True) as manager:
        for whole, tensor in zip(wholes, tensors, strict=True):
            dist.all_gather_into_tensor(whole, tensor)
    manager.wait()
    same(wholes, [total.repeat(size) for total in totals])
    with dist._coalescing_manager():
        for whole, tensor in zip(wholes, tensors, strict=True):
            dist.reduce_scatter_tensor(tensor, whole)
    same(tensors, [total * size for total in totals])


def check_send_and_recv(rank, size):
    after, before = (rank + 1) % size, (rank - 1) % size
    x = empty(5)
    if rank == 0:
        dist.send(data(0, 5).npu(), after)
    dist.recv(x, before)
    if rank:
        dist.send(x + 1, after)
    same(x, data(0, 5) + (rank - 1) % size)
    arrived = [empty(n) for n in (1, 2)]
    works = [dist.irecv(tensor, before) for tensor in arrived]
    works += [dist.isend(data(rank, n).npu(), after) for n in (1, 2)]
    for work in works:
        work.wait()
    same(arrived, [data(before, n) for n in (1, 2)])


def check_batched_transfers(rank, size):
    arrived = [empty(3) for _ in range(size)]
    ops = [dist.P2POp(dist.irecv, tensor, other) for other, tensor in enumerate(arrived)]
    ops += [dist.P2POp(dist.isend, data(rank, 3).npu() + other, other) for other in range(size)]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    same(arrived, [part + rank for part in everyones(size, 3)])
    if rank < 2:
        backend, x = dist.group.WORLD._get_backend(torch.device("npu")), empty(3)
        tensors = [data(rank, 3).npu(), x]
        backend.batch_isend_irecv(["isend", "irecv"], tensors, [1 - rank] * 2).wait()
        same(x, data(1 - rank, 3))


def check_objects(rank, size):
    gathered = [None] * size
    dist.all_gather_object(gathered, {"rank": "x" * rank})
    assert gathered == [{"rank": "x" * other} for other in range(size)]
    box = [rank, str(rank)]
    dist.broadcast_object_list(box, src=1)
    assert box == [1, "1"]
    dist.scatter_object_list(box, [[n] * n for n in range(size)], src=0)
    assert box[0] == [rank] * rank
    dist.gather_object(rank, gathered if rank == 0 else None)
    assert rank or gathered == list(range(size))


def check_subgroups(rank, size):
    options = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
    options.hccl_config = {"hccl_buffer_size": 200, "group_name": "ends"}
    ends = dist.new_group([0, size - 1], pg_options=options)
    mixed = dist.new_group(backend="cpu:gloo,npu:hccl")
    if rank in (0, size - 1):
        x = data(rank, 3).npu()
        dist.broadcast(x, size - 1, group=ends)
        same(x, data(size - 1, 3))
        backend = ends._get_backend(torch.device("npu"))
        assert isinstance(backend, torch_npu._C._distributed_c10d.ProcessGroupHCCL)
        assert backend.get_hccl_comm_name(rank) == "ends"
        options.hccl_config = {}
        assert backend.options.hccl_config["hccl_buffer_size"] == 200
        dist.destroy_process_group(ends)
    for device in ("cpu", "npu"):
        x = torch.ones(2, device=device)
        dist.all_reduce(x, group=mixed)
        assert x.tolist() == [size] * 2
    dist.barrier(mixed)
    names, backend = [None] * size, mixed._get_backend(torch.device("npu"))
    dist.all_gather_object(names, backend.get_hccl_comm_name(rank))
    world = dist.group.WORLD._get_backend(torch.device("npu"))
    assert set(names) == {backend.get_hccl_comm_name(rank)} != {world.get_hccl_comm_name(rank)}


def check_grouped_calls_end_together(rank, size):
    backend = dist.group.WORLD._get_backend(torch.device("npu"))
    small, large = torch.ones(1).npu(), torch.ones(1 << 21).npu()
    backend._group_start()
    first, second = (dist.all_reduce(x, async_op=True) for x in (small, large))
    backend._group_end()
    first.wait()
    assert second.is_completed()
    assert large[-1].item() == size


def check_functional(rank, size):
    mesh = init_device_mesh("npu", (1, size), mesh_dim_names=("alone", "all"))
    x, parts = data(rank, size, 2).npu(), everyones(size, size, 2)
    same(functional.all_reduce(x, "sum", mesh["alone"]) + 0, parts[rank])
    same(functional.all_reduce(x, "sum", mesh["all"]) + 0, sum(parts))
    same(functional.all_gather_tensor(x, 0, mesh["all"]) + 0, torch.cat(parts))
    same(functional.reduce_scatter_tensor(x, "sum", 0, mesh["all"])[0] + 0, sum(parts)[rank])
    swapped = functional.all_to_all_single(x, None, None, mesh["all"])
    same(swapped + 0, torch.stack([part[rank] for part in parts]))


def check_differentiable(rank, size):
    x = data(rank, 2).npu().requires_grad_()
    whole = differentiable._all_gather_base(empty(2 * size), x, dist.group.WORLD)
    (whole * (rank + 1)).sum().backward()
    same(x.grad, torch.full((2,), size * (size + 1) / 2))


def check_ddp(rank, size):
    def model():
        torch.manual_seed(0)
        layers = [torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2)]
        return torch.nn.Sequential(*layers)

    alone = model()
    alone(torch.cat(everyones(size, 4, 6))).square().mean().backward()
    for options in ({}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}):
        ddp = torch.nn.parallel.DistributedDataParallel(model().npu(), [rank], **options)
        for _ in range(3):
            ddp.zero_grad()
            ddp(data(rank, 4, 6).npu()).square().mean().backward()
        grads = [[p.grad.cpu() for p in each.parameters()] for each in (ddp, alone)]
        torch.testing.assert_close(*grads)
