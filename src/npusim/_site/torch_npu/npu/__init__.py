"""`torch.npu` and `torch_npu.npu`."""

from importlib import import_module as _import_module
from typing import Any

from npusim.api import unsimulated as _unsimulated
from npusim.api.npu import legacy_types as _legacy_types
from npusim.api.npu import random as _random
from npusim.api.npu.addresses import npurt
from npusim.api.npu.devices import (
    _get_device_index,
    _is_in_bad_fork,
    _lazy_call,
    _lazy_init,
    can_device_access_peer,
    device_count,
    get_device_capability,
    get_device_name,
    get_device_properties,
    init,
    is_available,
    is_initialized,
    utilization,
)
from npusim.api.npu.devices import exchange_device as _exchange_device
from npusim.api.npu.devices import exchange_device as _maybe_exchange_device
from npusim.api.npu.memory import mem_get_info
from npusim.api.npu.options import (
    are_compatible_impl_enabled,
    config,
    conv,
    matmul,
    use_compatible_impl,
)
from npusim.api.npu.random import _get_rng_state_offset, _set_rng_state_offset
from npusim.api.npu.recovery import restart_device
from npusim.api.npu.streams import _launch_host_func, _sleep, _subscribe_report, _unsubscribe_report
from npusim.api.npu.tuning import _get_deterministic_level, aclnn, set_deterministic_level
from torch_npu.npu import (
    _backends,
    amp,
    backends,
    graphs,
    memory,
    npu_config,
    random,
    streams,
    utils,
)
from torch_npu.npu._backends import *
from torch_npu.npu.autocast_utils import *
from torch_npu.npu.deterministic import *
from torch_npu.npu.graphs import *
from torch_npu.npu.memory import *
from torch_npu.npu.mstx import mstx
from torch_npu.npu.npu_config import *
from torch_npu.npu.random import *
from torch_npu.npu.streams import *
from torch_npu.npu.utils import *

globals().update(_unsimulated.placeholders("torch.npu", "stop_device"))
globals().update(_legacy_types.TYPES)


def __getattr__(name: str) -> Any:
    if name in ("NpuGraphOpHandler", "register_npu_graph_handler"):
        from npusim.api.npu import graph_update

        return getattr(graph_update, name)
    if name == "default_generators":
        return _random.default_generators() if is_initialized() else ()
    if name == "_initialized":
        return is_initialized()
    if name == "npugraph_ex":
        return _import_module(f"{__name__}.{name}")
    raise AttributeError(f"module 'torch_npu.npu' has no attribute {name!r}")
