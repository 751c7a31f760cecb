"""RPC with device tensors. Rank 0 calls, and rank 1 answers."""

import contextlib

import jobs
import pytest
import torch
import torch.distributed as dist
from torch.distributed import autograd, rpc
from torch_npu.distributed.rpc.options import NPUTensorPipeRpcBackendOptions


@contextlib.contextmanager
def workers(rank, pairs):
    port = [jobs.free_port()]
    dist.broadcast_object_list(port)
    options = NPUTensorPipeRpcBackendOptions(
        init_method=f"tcp://127.0.0.1:{port[0]}", num_worker_threads=4
    )
    if rank == 0 and pairs:
        options.set_device_map("1", pairs)
    rpc.init_rpc(str(rank), rpc.BackendType.NPU_TENSORPIPE, rank, 2, options)
    try:
        yield rank == 0
    finally:
        rpc.shutdown()


def describe(x):
    return str(x.device), x.is_leaf and x.requires_grad, torch.npu.current_device(), x * 2


def check_tensors_follow_the_device_map(rank, size):
    with workers(rank, {"npu:0": "npu:1"}) as calls:
        if calls:
            x = torch.arange(3.0, device="npu", requires_grad=True)
            *facts, doubled = rpc.rpc_sync("1", describe, (x,))
            assert facts == ["npu:1", True, 1]
            assert (doubled.device, doubled.tolist()) == (x.device, [0, 2, 4])
            assert rpc.rpc_async("1", describe, (x.cpu(),)).wait()[0] == "cpu"
            kept = rpc.remote("1", torch.add, (x, x), {"alpha": 2})
            assert rpc.rpc_sync("1", getattr, (torch.ones(1).npu(), "device")).index == 1
            assert (kept.to_here().device, kept.to_here().tolist()) == (x.device, [0, 3, 6])

            with autograd.context() as context:
                autograd.backward(context, [rpc.rpc_sync("1", torch.mul, (x, x)).sum()])
                gradient = autograd.get_gradients(context)[x]
            assert (gradient.device, gradient.tolist()) == (x.device, [0, 2, 4])


def check_a_device_with_no_map_is_an_error(rank, size):
    with workers(rank, {}) as calls:
        if calls:
            with pytest.raises(RuntimeError, match="Request device mapping is not available"):
                rpc.rpc_async("1", describe, (torch.ones(1).npu(),))
            with pytest.raises(RuntimeError, match="Response device mapping is not available"):
                rpc.rpc_sync("1", torch.Tensor.to, (torch.ones(1), "npu"))
            assert rpc.rpc_sync("1", torch.neg, (torch.ones(1),)).tolist() == [-1]


def check_bad_options_are_errors(rank, size):
    options = NPUTensorPipeRpcBackendOptions(device_maps={"1": {0: 1}}, devices=["npu:1"])
    with pytest.raises(ValueError, match="only supports 1-to-1 mapping"):
        options.set_device_map("1", {"npu:0": "npu:0"})
    with pytest.raises(ValueError, match="expect a list of npu devices"):
        options.set_devices(["cpu"])
    for devices, message in (([1], "unexpected source"), ([0, 0], "duplicated"), ([9], "invalid")):
        options.set_devices(devices)
        with pytest.raises(ValueError, match=message):
            rpc.backend_registry.init_backend(
                rpc.BackendType.NPU_TENSORPIPE, dist.HashStore(), "0", 0, 1, options
            )
