"""The examples, which compare their losses with those of one process, and their variations."""

import sys

import jobs
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from collective_checks import data, everyones, same

sys.path.insert(0, str(jobs.EXAMPLES))
import common


def check_ddp(rank, size):
    __import__("ddp").main(rank, size)


def check_fsdp2(rank, size):
    __import__("fsdp2").main(rank, size)


def check_tensor_parallel(rank, size):
    __import__("tensor_parallel").main(rank, size)


def check_pipeline(rank, size):
    if not torch.__version__.startswith("2.12."):
        return __import__("pipeline").main(rank, size)
    # That torch saves CUDA's generator on any device, and torch_npu's branch does not patch it.
    with pytest.raises((AssertionError, RuntimeError), match=r"CUDA|NVIDIA"):
        __import__("pipeline").main(rank, size)


def check_torch_npus_pipeline_takes_a_mode(rank, size):
    from torch.distributed.pipelining import SplitPoint
    from torch_npu.distributed.pipelining import pipeline

    class Branching(torch.nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    class Layers(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 2)

        def forward(self, x):
            return self.second(self.first(x))

    model, x, split = Layers().npu(), torch.randn(3, 4).npu(), {"second": SplitPoint.BEGINNING}
    expected = model(x)
    pipe = pipeline(model, (x,), split_spec=split, mode="fx", atomic_units=["first"])
    assert pipe.num_stages == 2
    torch.testing.assert_close(pipe(x)[0], expected)
    with pytest.raises(ValueError, match="only supported when"):
        pipeline(model, (x,), atomic_units=["first"])
    with pytest.raises(NotImplementedError, match="not simulated"):
        pipeline(Branching(), (x,), mode="fx")


def check_context_parallel(rank, size):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.nn import functional as F
    from torch_npu.distributed.tensor.experimental import context_parallel

    mesh = init_device_mesh("npu", (size,))
    if torch.__version__ < "2.10":
        with pytest.raises(NotImplementedError, match="not simulated"):
            context_parallel(mesh)
        return
    from torch.distributed.tensor.experimental._context_parallel import context_parallel_unshard

    torch.manual_seed(0)
    wholes = [torch.randn(2, 2, 16, 8, requires_grad=True) for _ in range(3)]
    expected = F.scaled_dot_product_attention(*wholes, is_causal=True)
    expected.square().sum().backward()
    parts = [whole.detach().npu() for whole in wholes]
    with context_parallel(mesh, buffers=parts, buffer_seq_dims=[2] * 3):
        leaves = [part.detach().requires_grad_() for part in parts]
        result = F.scaled_dot_product_attention(*leaves, is_causal=True)
        result.square().sum().backward()
    assert result.shape[2] == 16 // size
    found = context_parallel_unshard(mesh, [result, *(x.grad for x in leaves)], [2] * 4)
    torch.testing.assert_close([x.cpu() for x in found], [expected, *(x.grad for x in wholes)])


def trains(name, model, rank, size):
    common.verify(name, common.train(model, common.new_optimizer(model), rank=rank, size=size))


def check_ddp_with_a_communication_hook(rank, size):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    model = common.new_model().npu()
    model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.01, static_graph=True)
    model.register_comm_hook(None, allreduce_hook)
    trains("DDP with a hook", model, rank, size)


def check_fsdp1(rank, size):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    policy = ModuleWrapPolicy([common.Block])
    model = FullyShardedDataParallel(common.new_model().npu(), auto_wrap_policy=policy)
    trains("FSDP1", model, rank, size)


def check_fsdp2_with_offload(rank, size):
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    model = common.new_model()
    for module in (model[1], model[2], model):
        fully_shard(module, offload_policy=CPUOffloadPolicy())
    trains("FSDP2 with offload", model, rank, size)


def check_dtensor_random_numbers(rank, size):
    from torch.distributed import tensor
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh("npu", (size,))
    whole = tensor.rand(size, 8, device_mesh=mesh, placements=[tensor.Shard(0)]).full_tensor()
    assert not torch.equal(whole[0], whole[1])
    copy = tensor.rand(8, device_mesh=mesh, placements=[tensor.Replicate()]).to_local()
    dist.all_gather_into_tensor(whole, copy)
    assert torch.equal(whole[0], whole[1])


def check_repeat_interleave_on_shards_of_unequal_size(rank, size):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("npu", (size,))
    for shape, sharded in (((4, 5), 1), ((5, 4), 0), ((5, 4), 1)):
        x = torch.randn(shape).npu().requires_grad_()
        spread = distribute_tensor(x.detach(), mesh, [Shard(sharded)]).requires_grad_()
        expected, found = x.repeat_interleave(3, -1), torch.repeat_interleave(spread, 3, -1)
        assert torch.equal(found.full_tensor(), expected)
        assert found.placements[0].is_replicate() == (shape == (4, 5))
        expected.backward(expected.detach())
        found.backward(distribute_tensor(expected.detach(), mesh, [Shard(1)]))
        torch.testing.assert_close(spread.grad.full_tensor(), x.grad)


def check_fused_operators_on_dtensors(rank, size):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    def layer(x, gamma, cos):
        y = torch.ops.npu.npu_rms_norm(x, gamma)[0]
        return torch.ops.npu.npu_swiglu(torch.ops.npu.npu_rotary_mul(y, cos, cos * 2))

    mesh = init_device_mesh("npu", (size,))
    shapes = ((2, 4, 2, 8), (8,), (1, 4, 1, 8))
    whole = [torch.randn(shape).npu().requires_grad_() for shape in shapes]
    expected = layer(*whole)
    gradients = torch.autograd.grad(expected.sum(), whole)
    for dim in range(4):
        placements = (Shard(dim), Replicate(), Replicate())
        pairs = zip(whole, placements, strict=True)
        sharded = [distribute_tensor(t.detach(), mesh, [p]).requires_grad_() for t, p in pairs]
        y = layer(*sharded)
        assert dim == 3 or y.placements == (Shard(dim),)
        results = [y, *torch.autograd.grad(y.full_tensor().sum(), sharded)]
        results = [each.full_tensor() for each in results]
        torch.testing.assert_close(results, [expected, *gradients], rtol=1e-4, atol=1e-4)
        total = torch.ops.npu.npu_add_rms_norm(*(sharded[i].detach() for i in (0, 0, 1)))[2]
        torch.testing.assert_close(total.full_tensor(), whole[0].detach() * 2)


def check_sharded_grad_scaler(rank, size):
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    weight, scaler = torch.nn.Parameter(torch.ones(2).npu()), ShardedGradScaler("npu")
    optimizer = torch.optim.SGD([weight], lr=1)
    for factor in (float("inf") if rank else 1.0, 3.0):
        optimizer.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert weight.tolist() == [-2, -2]


def check_sync_batch_norm(rank, size):
    whole = torch.cat(everyones(size, 4, 3)).requires_grad_()
    expected = torch.nn.BatchNorm1d(3)(whole)
    (expected**3).sum().backward()
    x = data(rank, 4, 3).npu().requires_grad_()
    y = torch.nn.SyncBatchNorm(3).npu()(x)
    (y**3).sum().backward()
    shares = [each.chunk(size)[rank] for each in (expected, whole.grad)]
    torch.testing.assert_close([y.cpu(), x.grad.cpu()], shares, rtol=1e-4, atol=1e-4)


def reduces(x):
    y = x * 2
    dist.all_reduce(y)
    return functional.all_gather_tensor(y + x, 0, dist.group.WORLD) + 1


def compiles(backend, rank, size):
    compiled = torch.compile(reduces, backend=backend, fullgraph=True)
    for step in range(3):
        parts = [part + step for part in everyones(size, 4)]
        same(compiled(parts[rank].npu()), torch.cat([sum(parts) * 2 + p for p in parts]) + 1)


def check_compiled_collectives(rank, size):
    compiles("aot_eager", rank, size)
