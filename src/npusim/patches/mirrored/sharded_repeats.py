"""`repeat_interleave` on a DTensor, which is one operator on Ascend.

PyTorch's own version is made of views, and they fail on shards of unequal size.
Source: Ascend/pytorch:torch_npu/distributed/tensor/_math_ops.py.
"""

import math
import sys
from typing import Any

import torch

from npusim._core import core


def _repeat(x: Any, repeats: int, dim: int | None) -> torch.Tensor | None:
    """Gives None to leave the call to PyTorch."""
    dtensor = sys.modules.get("torch.distributed.tensor")
    if not dtensor or not isinstance(x, dtensor.DTensor) or dim is None:
        return None
    if not -x.ndim <= dim < x.ndim:
        return None
    mesh, along = x.device_mesh, dtensor.Shard(dim % x.ndim)
    parts = math.prod(mesh.size(i) for i, place in enumerate(x.placements) if place == along)

    def stays(place: Any) -> bool:
        return type(place) is dtensor.Shard and (place != along or x.shape[dim] % parts == 0)

    places = [place if stays(place) else dtensor.Replicate() for place in x.placements]
    local = x.redistribute(mesh, places).to_local().repeat_interleave(repeats, dim)
    shape = list(x.shape)
    shape[dim] *= repeats
    strides = torch._prims_common.make_contiguous_strides_for(shape)
    result: torch.Tensor = dtensor.DTensor.from_local(
        local, mesh, places, shape=torch.Size(shape), stride=strides
    )
    return result


def install(_: object) -> None:
    core.on("repeat_subclass", _repeat)
