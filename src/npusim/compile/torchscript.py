"""`torch_npu.jit.optimize`. Source: Ascend/pytorch:torch_npu/jit/."""

from typing import Any

import torch

_EXACT_GELU = """graph(%input):
    %exact = prim::Constant[value='none']()
    %result = aten::gelu(%input, %exact)
    return (%result)"""
_FAST_GELU = """graph(%input):
    %result = npu::fast_gelu(%input)
    return (%result)"""


def optimize(jit_mod: Any) -> None:
    """Puts `fast_gelu`, which is less exact, in the place of each GELU."""
    torch._C._jit_pass_custom_pattern_based_rewrite_graph(_EXACT_GELU, _FAST_GELU, jit_mod.graph)
