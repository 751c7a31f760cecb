"""Names of the real `torch.npu` that drive the hardware or its tools. Calling one says so."""

from collections.abc import Callable
from typing import NoReturn

from npusim.chips.errors import NotSimulated

_NAMES = """
    check_uce_in_memory empty_virt_addr_cache finalize_dump init_dump obfuscation_calculate
    obfuscation_finalize obfuscation_initialize set_aoe set_dump stop_device
    stress_detect utilization
"""


def _function(full_name: str) -> Callable[..., NoReturn]:
    def function(*args: object, **kwargs: object) -> NoReturn:
        raise NotSimulated(f"npusim: {full_name} is not simulated")

    function.__name__ = function.__qualname__ = full_name.rpartition(".")[2]
    return function


def functions(module: str) -> dict[str, Callable[..., NoReturn]]:
    return {name: _function(f"{module}.{name}") for name in _NAMES.split()}


def top_level() -> dict[str, Callable[..., NoReturn]]:
    """The same for the names of `torch_npu` itself that are not operators."""
    names = ("HiFloat8Tensor", "ParallelStore", "_ShardedGradScaler", "matmul_checksum")
    return {name: _function(f"torch_npu.{name}") for name in names}


def conditional_nodes() -> dict[str, Callable[..., NoReturn]]:
    """The same for capturing `torch.cond`."""
    names = ("NPUGraphCaptureControlFlowOpDispatchMode", "ControlFlowOpWarmupDispatchMode")
    return {name: _function(f"torch_npu.npu._npugraph_conditional_nodes.{name}") for name in names}
