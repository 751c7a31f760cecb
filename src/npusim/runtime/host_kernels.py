"""ATen operators that Ascend runs and PyTorch's CPU kernels do not, at all or in some dtypes.

Sources: Ascend/op-plugin:op_plugin/config/op_plugin_functions.yaml and test/test_base_ops/.
The core calls these with CPU tensors.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npusim._core import core

_HALVES = (torch.float16, torch.bfloat16)
_WIDENED = """
    _cdist_forward _cdist_backward avg_pool3d avg_pool3d_backward _upsample_bilinear2d_aa
    _upsample_bilinear2d_aa_backward _upsample_bicubic2d_aa _upsample_bicubic2d_aa_backward
"""

_library = torch.library.Library("aten", "IMPL")


def _wide(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in _HALVES else value


def _widened(name: str) -> Callable[..., Tensor]:
    def kernel(first: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = getattr(torch.ops.aten, name).default(*map(_wide, (first, *args)), **kwargs)
        return result.to(first.dtype)

    return kernel


def _with_result_dtype(name: str) -> Callable[..., Tensor]:
    def kernel(*args: Any, **kwargs: Any) -> Tensor:
        *operands, dtype = args
        return getattr(torch, name)(*map(_wide, operands), **kwargs).to(dtype)

    return kernel


def _histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """Of integers too. Source: op_plugin/ops/opapi/HistcKernelNpuOpApi.cpp."""
    return torch.histc(x if x.is_floating_point() else x.double(), bins, min, max).to(x.dtype)


def install() -> None:
    kernels: dict[str, Callable[..., Any]] = {
        "histc": _histc,
        **{name: _widened(name) for name in _WIDENED.split()},
        **{f"{name}.dtype": _with_result_dtype(name) for name in ("mm", "bmm", "addmm", "baddbmm")},
    }
    for name, kernel in kernels.items():
        if core.has_operator(f"aten::{name}"):
            _library.impl(name, kernel, "PrivateUse2")
            core.route(f"aten::{name}")
