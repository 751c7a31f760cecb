import importlib as _importlib

from npusim._core import core as _core
from npusim.api.npu.addresses import (
    _construct_NPU_Tensor_From_Storage_And_Metadata,
    _construct_storage_from_data_pointer,
    _npu_getCurrentRawStream,
    _tensor_construct_from_storage,
    _weak_ref_tensor,
)
from npusim.api.npu.devices import _NPUDeviceProperties
from npusim.api.npu.devices import current_device as _npu_getDevice
from npusim.api.npu.devices import device_count as _npu_getDeviceCount
from npusim.api.npu.devices import get_soc_version as _npu_get_soc_version
from npusim.api.npu.devices import set_device as _npu_setDevice
from npusim.api.npu.devices import synchronize as _npu_synchronize
from npusim.api.npu.graphs import NPUGraph as _NPUGraph
from npusim.api.npu.memory import empty_cache as _npu_emptyCache
from npusim.api.npu.memory import host_empty_cache as _npu_hostEmptyCache
from npusim.api.npu.options import get_option as _npu_getOption
from npusim.api.npu.options import set_option as _npu_setOption
from npusim.api.npu.streams import Event as _NPUEventBase
from npusim.api.npu.streams import Stream as _NPUStreamBase
from npusim.api.utilities import empty_strided as _empty_strided_npu

_NPUTaskGroupHandle = _core.TaskGroup
_npu_getCurrentRawStreamNoWait = _npu_getCurrentRawStream


def __getattr__(name: str) -> object:
    if name == "_distributed_c10d":
        return _importlib.import_module(f"{__name__}.{name}")
    if name == "_npurt":
        return _importlib.import_module("npusim.api.npu.addresses").npurt()
    if name == "_npu_fused_infer_attention_score_out_graph":
        return _importlib.import_module("npusim.api.npu.graph_update").update_attention
    if name == "_logging":
        return _importlib.import_module("npusim.api.npu.logs")
    if name == "_mstx":
        return _importlib.import_module("npusim.api.profiler.marks").Bindings
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
