"""What HCCL refuses. A refusal is local, and leaves the group usable."""

import pytest
import torch
import torch.distributed as dist
import torch_npu
from collective_checks import empty
from torch.distributed import ReduceOp

from npusim.hardware import gate


def refused(phrase, code):
    return pytest.raises(RuntimeError, match=f"(?s){phrase}.*ERR02{code:03d}")


def check_dtypes(rank, size):
    double = torch.ones(size, dtype=torch.int64, device="npu").view(torch.float64)
    with refused("HCCL allreduce: Unsupported data type at::kDouble", 7):
        dist.all_reduce(double)
    dist.broadcast(double, 0)
    with refused("HCCL _reduce_scatter_base: Unsupported data type at::kByte", 7):
        dist.reduce_scatter_tensor(empty(1, dtype=torch.uint8), empty(size, dtype=torch.uint8))
    with refused("Unsupported data type for HCCL process group", 7):
        dist.group.WORLD.broadcast([empty(2, dtype=torch.complex64)])


def check_reduce_ops(rank, size):
    x = torch.ones(2, dtype=torch.int32, device="npu")
    for name in ("BAND", "BOR", "BXOR"):
        with refused(f"Cannot use ReduceOp.{name} with HCCL", 7):
            dist.all_reduce(x, getattr(ReduceOp, name))
    with refused("PreMulSum Data type must be", 2):
        dist.all_reduce(x, torch_npu.distributed._make_hccl_premul_sum(2.0))
    x = torch.tensor([rank + 1, -rank - 1], dtype=torch.int32).npu()
    dist.all_reduce(x, ReduceOp.AVG)
    assert x.tolist() == [(size + 1) // 2, -((size + 1) // 2)]


def check_lifted_rules_compute(rank, size):
    with gate.lifted("hccl-bitwise-reduction", "hccl-contiguous", "hccl-dtype", "hccl-gather"):
        bits, mine = torch.full((size,), 1 << rank).npu(), empty(1, dtype=torch.int64)
        dist.reduce_scatter_tensor(mine, bits, ReduceOp.BXOR)
        dist.all_reduce(bits, ReduceOp.BOR)
        assert {*bits.tolist(), *mine.tolist()} == {2**size - 1}
        with refused("Cannot use ReduceOp.BOR", 7):
            dist.all_reduce(empty(1, dtype=torch.float32), ReduceOp.BOR)
        whole = torch.arange(6.0).view(2, 3).npu()
        dist.all_reduce(whole[:, ::2])
        assert whole.tolist() == [[0, 1, 2 * size], [3 * size, 4, 5 * size]]
        for dtype in (torch.float64, torch.uint16, torch.uint32):
            x = torch.full((2,), 300).to(dtype).npu()
            dist.all_reduce(x)
            assert x.cpu().tolist() == [300 * size] * 2
        parts = empty(size, 1, dtype=torch.int64)
        dist.group.WORLD.gather([list(parts)] if rank == 0 else [], [mine]).wait()
        assert rank or parts.flatten().tolist() == [2**size - 1] * size


def check_layouts(rank, size):
    strided = empty(3, 2).t()
    for call in (dist.all_reduce, lambda x: dist.send(x, (rank + 1) % size)):
        with refused("Tensors must be contiguous", 2):
            call(strided)
    with refused("Tensors must be contiguous", 2):
        dist.batch_isend_irecv([dist.P2POp(dist.isend, strided, 0)])
    dist.distributed_c10d._world.pg_coalesce_state.clear()
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1))
    with refused("Tensors must be NPU and dense", 2):
        dist.all_gather([torch.ones(1) for _ in range(size)], empty(1))


def check_sizes(rank, size):
    with refused("world_size times input tensor size", 1):
        dist.all_gather_into_tensor(empty(size + 1), empty(1))
    with refused("output size times world size", 1):
        dist.reduce_scatter_tensor(empty(1), empty(size + 1))
    with refused("must match number of collective participants", 1):
        dist.all_gather([empty(1)] * (size + 1), empty(1))
    with refused("does not divide equally", 1):
        dist.all_to_all_single(empty(size + 1), empty(size + 1))
    with refused("Split sizes doesn't match", 2):
        dist.all_to_all_single(empty(size), empty(size), [2] * size, [1] * size)
    with pytest.raises(RuntimeError, match="npusim: send: rank 9 is not in a group"):
        dist.group.WORLD.send([empty(1)], 9, 0)


def check_missing_operations(rank, size):
    with refused("does not support recv", 7):
        dist.recv(empty(1))
    x, parts = torch.full((1,), rank, device="npu"), empty(size, 1, dtype=torch.int64)
    arguments = ([list(parts)] if rank == 0 else [], [x])
    with refused("does not support gather", 7):
        dist.group.WORLD.gather(*arguments)
    torch.npu.use_compatible_impl(True)
    try:
        dist.group.WORLD.gather(*arguments).wait()
    finally:
        torch.npu.use_compatible_impl(False)
    assert rank or parts.flatten().tolist() == list(range(size))


def check_a_name_cannot_be_set_once_it_was_read(rank, size):
    backend = dist.new_group()._get_backend(torch.device("npu"))
    backend.get_hccl_comm_name(rank)
    with refused("has already set the name", 3):
        backend._set_hccl_comm_name("late")


def check_the_parts_of_a_reduce_scatter_are_on_its_device(rank, size):
    parts = [torch.ones(2, device=f"npu:{(rank + 1) % size}") for _ in range(size)]
    with refused("tensors to reduce_scatter must all reside on the same device", 1):
        dist.reduce_scatter(empty(2), parts)
