"""The options of the RPC backend NPU_TENSORPIPE.

Source: Ascend/pytorch:torch_npu/distributed/rpc/options.py.
"""

from typing import Any

import torch
from torch._C._distributed_rpc import _TensorPipeRpcBackendOptionsBase
from torch.distributed.rpc import constants
from torch.distributed.rpc.options import _to_device_map

from npusim.hardware.errors import Code, Module, suffix

Device = int | str | torch.device


def bad_value(message: str) -> ValueError:
    return ValueError(message + suffix(Module.DIST, Code.VALUE))


def _to_device(device: Device) -> torch.device:
    if (device := torch.device(device)).type != "npu":
        raise bad_value(
            f"`set_devices` expect a list of npu devices, but got device type {device.type}."
        )
    return device


class NPUTensorPipeRpcBackendOptions(_TensorPipeRpcBackendOptionsBase):
    def __init__(
        self,
        *,
        num_worker_threads: int = constants.DEFAULT_NUM_WORKER_THREADS,
        rpc_timeout: float = constants.DEFAULT_RPC_TIMEOUT_SEC,
        init_method: str = constants.DEFAULT_INIT_METHOD,
        device_maps: dict[str, dict[Device, Device]] | None = None,
        devices: list[Device] | None = None,
        _transports: list[Any] | None = None,
        _channels: list[Any] | None = None,
    ) -> None:
        super().__init__(
            num_worker_threads, _transports, _channels, rpc_timeout, init_method, {}, []
        )
        self.set_devices(devices or [])
        for worker, pairs in (device_maps or {}).items():
            self.set_device_map(worker, pairs)

    def set_device_map(self, to: str, device_map: dict[Device, Device]) -> None:
        """Adds to the pairs that are set already for the worker `to`."""
        pairs, earlier = _to_device_map(device_map), self.device_maps.get(to, {})
        for here, there in pairs.items():
            if earlier.get(here, there) != there:
                raise bad_value(
                    "`set_device_map` only supports 1-to-1 mapping, "
                    f"trying to map {here} to {there} and {earlier[here]}"
                )
        self._set_device_map(to, pairs)

    def set_devices(self, devices: list[Device]) -> None:
        self.devices = [_to_device(device) for device in devices]
