"""The RPC backend NPU_TENSORPIPE. PyTorch's own agent carries each tensor as a copy on the host.

Autograd records the copies, so distributed autograd follows them too.
Source: Ascend/pytorch:torch_npu/distributed/rpc/backend_registry.py and
torch_npu/csrc/distributed/rpc/tensorpipe_agent.cpp.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import rpc
from torch.distributed.rpc import api, internal

from npusim.api.npu import devices
from npusim.api.rpc_options import NPUTensorPipeRpcBackendOptions, refuse
from npusim.hardware.errors import Code, not_simulated

DeviceMap = dict[torch.device, torch.device]
_HOST = torch.device("cpu")
_serialize = internal._internal_rpc_pickler.serialize


@dataclass
class _Worker:
    name: str
    device: int
    """The current device of the threads that run other workers' calls."""
    maps: dict[str, DeviceMap]


_worker: _Worker | None = None


def _places(
    sources: Sequence[torch.device], pairs: DeviceMap, kind: str, destination: str
) -> list[torch.device]:
    pairs = {_HOST: _HOST} | pairs
    for source in sources:
        if source not in pairs:
            refuse(
                "TensorPipe RPC backend only supports CPU tensors by default. Move them to the "
                f"CPU, or call `set_device_map`. {kind} device mapping is not available for "
                f"destination {destination}, but found tensor on device: {source}",
                Code.PARAM,
                RuntimeError,
            )
    return [pairs[source] for source in sources]


def _place(tensors: list[Tensor], places: list[torch.device]) -> list[Tensor]:
    return [
        each if place == _HOST else each.detach().to(place)
        for each, place in zip(tensors, places, strict=True)
    ]


@torch.enable_grad()
def _connect(received: list[Tensor], placed: list[Tensor]) -> None:
    """Gives each placed tensor its history. Outside distributed autograd it stays a leaf."""
    for source, copy in zip(received, placed, strict=True):
        if copy is not source and source.requires_grad:
            copy.requires_grad_() if source.is_leaf else copy.copy_(source)


def _run_request(call: Any, received: list[Tensor], placed: list[Tensor]) -> Any:
    assert _worker is not None
    if isinstance(call, Exception):
        raise call
    devices.set_device(_worker.device)
    _connect(received, placed)  # PyTorch has given them a history since they were unpickled.
    return call.func(*call.args, **call.kwargs)


def _open_request(pickled: bytes, tensors: list[Tensor], places: list[torch.device]) -> Any:
    placed = _place(tensors, places)
    call = internal.deserialize(pickled, placed)
    return internal.PythonUDF(_run_request, (call, tensors, placed), {})


def _open_response(
    pickled: bytes, tensors: list[Tensor], sources: list[torch.device], sender: str
) -> Any:
    assert _worker is not None
    back = {there: here for here, there in _worker.maps.get(sender, {}).items()}
    placed = _place(tensors, _places(sources, back, "Response", _worker.name))
    _connect(tensors, placed)
    return internal.deserialize(pickled, placed)


class _Parcel:
    """A pickled message with its tensors on the host. Unpickling it calls `opener`."""

    def __init__(
        self, opener: Callable[..., Any], pickled: bytes, tensors: list[Tensor], *address: object
    ) -> None:
        with torch.enable_grad():
            self._call = opener, (pickled, [each.cpu() for each in tensors], *address)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _serialize_response(value: object) -> tuple[bytes, list[Tensor]]:
    """A request passes through as it is, since its destination is not known here."""
    pickled, tensors = _serialize(value)
    if _worker is None or not tensors or isinstance(value, internal.PythonUDF):
        return pickled, tensors
    sources = [each.device for each in tensors]
    return _serialize(_Parcel(_open_response, pickled, tensors, sources, _worker.name))


def _run_builtin(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    namespace, operator = name.split("::")
    return getattr(getattr(torch.ops, namespace), operator)(*args, **kwargs)


def _reroute(kind: str) -> None:
    """`kind` is "rpc" for `rpc_sync` and `rpc_async`, and "remote" for `remote`."""
    names = [f"_invoke_{kind}_{way}" for way in ("python_udf", "builtin", "torchscript")]
    send_python, send_builtin, send_script = (getattr(api, name) for name in names)

    def python(to: Any, pickled: bytes, tensors: list[Tensor], *rest: Any) -> Any:
        if _worker is not None:
            sources = [each.device for each in tensors]
            places = _places(sources, _worker.maps.get(to.name, {}), "Request", to.name)
            pickled, tensors = _serialize(_Parcel(_open_request, pickled, tensors, places))
        return send_python(to, pickled, tensors, *rest)

    def builtin(to: Any, name: str, timeout: float, /, *args: Any, **kwargs: Any) -> Any:
        if _worker is None:
            return send_builtin(to, name, timeout, *args, **kwargs)
        call = internal.PythonUDF(_run_builtin, (name, args, kwargs), {})
        return python(to, *_serialize(call), timeout, False)

    def script(*args: Any, **kwargs: Any) -> Any:
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        if _worker and any(isinstance(x, Tensor) and x.device.type == "npu" for x in leaves):
            not_simulated("sending NPU tensors to a TorchScript function by RPC")
        return send_script(*args, **kwargs)

    vars(api).update(zip(names, (python, builtin, script), strict=True))


@functools.cache
def _patch_torch() -> None:
    vars(internal._internal_rpc_pickler)["serialize"] = _serialize_response
    _reroute("rpc")
    _reroute("remote")
    reset = api._reset_current_rpc_agent

    def leave() -> None:
        global _worker
        reset()
        _worker = None

    api._reset_current_rpc_agent = leave


def _check_devices(name: str, options: NPUTensorPipeRpcBackendOptions) -> None:
    def exist(some: Sequence[torch.device]) -> bool:
        return all(each == _HOST or each.index in range(devices.device_count()) for each in some)

    own = options.devices
    if len(set(own)) < len(own):
        refuse(f"Node {name} has duplicated devices: {own}")
    if not exist(own):
        refuse(f"Node {name} has devices with invalid indices: {own}")
    for to, pairs in options.device_maps.items():
        where = f"in its device map for {to}: {pairs}"
        if own and not pairs.keys() <= set(own):
            refuse(f"Node {name} has unexpected source devices {where}")
        if not exist(list(pairs)):
            refuse(f"Node {name} has source devices with invalid indices {where}")


def start_agent(
    store: Any, name: str, rank: int, world_size: int | None, rpc_backend_options: Any
) -> Any:
    global _worker
    options = rpc_backend_options
    if not isinstance(options, NPUTensorPipeRpcBackendOptions):
        message = f"`rpc_backend_options` must be a `NPUTensorPipeRpcBackendOptions`. {options}"
        refuse(message, Code.TYPE, TypeError)
    _check_devices(name, options)
    _patch_torch()
    on_host = rpc.TensorPipeRpcBackendOptions(
        num_worker_threads=options.num_worker_threads,
        rpc_timeout=options.rpc_timeout,
        init_method=options.init_method,
    )
    # Another worker's call may arrive before the agent is returned.
    _worker = _Worker(name, devices.current_device(), options.device_maps)
    try:
        backend = rpc.BackendType["TENSORPIPE"]
        return rpc.backend_registry.init_backend(backend, store, name, rank, world_size, on_host)
    except BaseException:
        _worker = None
        raise
