"""Context parallelism: each rank has a part of the sequence, and the keys go round in a ring.

PyTorch has the ring, and torch_npu gives it the device's attention operator. For a DTensor,
npusim's attention is the CPU's fused operator, so that is the one that gets a handler here.

Source: Ascend/pytorch:torch_npu/distributed/tensor/experimental/_context_parallel/.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Shard
from torch.utils._pytree import tree_map_only

_SEQUENCE = 2


def _handler(ring: Callable[..., Any], **fixed: Any) -> Callable[..., Any]:
    def handle(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        names = [argument.name for argument in operator._schema.arguments]
        values = dict(zip(names, args, strict=False)) | kwargs
        if values.get("attn_mask") is not None:
            raise NotImplementedError(
                "npu_fusion_attention_v3 in NPU context parallel does not support arbitrary "
                "atten_mask yet."
            )
        mesh, places = values["query"].device_mesh, [Shard(_SEQUENCE)]
        own = tree_map_only(
            DTensor, lambda x: x.detach().redistribute(mesh, places).to_local(), values
        )
        results = ring(mesh.get_group(), _SEQUENCE, operator, **fixed, **own)
        return tuple(DTensor.from_local(x, mesh, places, run_check=False) for x in results)

    return handle


def install(attention: Any) -> None:
    forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    attention.custom_ops[forward] = _handler(attention._templated_ring_attention)
    attention.custom_ops[backward] = _handler(
        attention._templated_ring_attention_backward, grad_out_name="grad_out"
    )
