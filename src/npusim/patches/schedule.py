"""When each patch is applied. Most wait until the program imports the part of torch in question."""

import functools
import importlib
from types import ModuleType

from npusim.patches.after_import import after_import

# A module of torch's, and the modules here whose `install` is called with it, in this order.
PATCHES = {
    "torch": """
        own.printing mirrored.tensors own.tensor_npu mirrored.modules mirrored.dlpack
        own.dlpack_device mirrored.multiprocessing mirrored.serialization mirrored.distributed
        mirrored.data_parallel mirrored.graph_steps own.backward_thread own.moved_classes
        mirrored.casts mirrored.defaults mirrored.dropout_mask mirrored.sharded_repeats
        own.cuda_only
    """,
    "torch._dynamo": "mirrored.dynamo own.dynamo own.constant_floats mirrored.has_triton",
    "torch._functorch.aot_autograd": "mirrored.recomputed_random own.traced_strides",
    "torch._higher_order_ops.triton_kernel_wrap": "own.triton_kernels",
    "torch._inductor.compile_fx": """
        own.inductor mirrored.inductor_decompositions mirrored.inductor_graphs
    """,
    "torch.distributed.fsdp.sharded_grad_scaler": "mirrored.sharded_scaler",
    "torch.distributed.pipelining.stage": "own.pipelining",
    "torch.distributed.rpc": "mirrored.rpc",
    "torch.distributed.tensor": "mirrored.sharding mirrored.sharding_by_name",
    "torch.fx.experimental.proxy_tensor": "own.pattern_tracing",
    "torch.nn.attention.flex_attention": "mirrored.flex_attention",
    "torch.testing._internal.optests.generate_tests": "own.opcheck",
    "torch.utils.data.dataloader": "mirrored.data_loader",
}


def _apply(patches: str, module: ModuleType) -> None:
    for patch in patches.split():
        importlib.import_module(f"npusim.patches.{patch}").install(module)


def install() -> None:
    for name, patches in PATCHES.items():
        after_import(name, functools.partial(_apply, patches))
