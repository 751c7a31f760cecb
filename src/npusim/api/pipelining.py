"""torch_npu's `pipeline`, which can trace a model with torch.fx in place of torch.export.

Source: Ascend/pytorch:torch_npu/distributed/pipelining/_pipelining_patch.py.
"""

from typing import Any

import torch
from torch.distributed import pipelining

from npusim.hardware import gate
from npusim.hardware.errors import not_simulated


def pipeline(
    module: torch.nn.Module,
    mb_args: tuple[Any, ...],
    mb_kwargs: dict[str, Any] | None = None,
    split_spec: Any = None,
    split_policy: Any = None,
    mode: str | None = None,
    atomic_units: list[str] | None = None,
) -> Any:
    """npusim traces with torch.export in both modes, which gives stages with the same values."""
    if mode not in (None, "export", "fx"):
        raise ValueError("`mode` must be one of None, 'export', or 'fx'.")
    if atomic_units is not None and mode != "fx":
        raise ValueError("`atomic_units` is only supported when `mode='fx'`.")
    try:
        return pipelining.pipeline(module, mb_args, mb_kwargs, split_spec, split_policy)
    except RuntimeError as error:
        if mode != "fx" or gate.is_refusal(error):
            raise
        not_simulated("pipeline(mode='fx') of a model that torch.export cannot trace")
