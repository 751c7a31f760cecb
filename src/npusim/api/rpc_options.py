"""The options of the RPC backend NPU_TENSORPIPE."""

from typing import Any, NoReturn

import torch
from torch._C._distributed_rpc import _TensorPipeRpcBackendOptionsBase
from torch.distributed.rpc import constants
from torch.distributed.rpc.options import _to_device_map

from npusim.hardware import gate
from npusim.hardware.errors import Code, Module, coded
from npusim.hardware.registry import declare
from npusim.hardware.rule import Rule, Witness

Device = int | str | torch.device

_DEVICES = declare(
    Rule(
        "rpc-devices",
        what=(
            "RPC needs torch_npu's own options. Their devices must be NPUs that exist, and each "
            "device map must be one to one. A device tensor can be sent only if a map names its "
            "device."
        ),
        sources=(
            "Ascend/pytorch:torch_npu/distributed/rpc/options.py",
            "Ascend/pytorch:torch_npu/distributed/rpc/backend_registry.py",
            "Ascend/pytorch:torch_npu/csrc/distributed/rpc/tensorpipe_agent.cpp",
        ),
        remedy="Correct the calls of set_devices and set_device_map on the options.",
        witness=Witness.varying(
            'NPUTensorPipeRpcBackendOptions(devices=["$"])',
            "cpu",
            "npu:0",
            setup="from torch_npu.distributed.rpc.options import NPUTensorPipeRpcBackendOptions",
        ),
        final=True,
    )
)


def refuse(message: str, code: Code = Code.VALUE, kind: type[Exception] = ValueError) -> NoReturn:
    gate.stop(_DEVICES, coded(message, Module.DIST, code, kind))


def _to_device(device: Device) -> torch.device:
    if (device := torch.device(device)).type != "npu":
        refuse(f"`set_devices` expect a list of npu devices, but got device type {device.type}.")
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
                refuse(
                    "`set_device_map` only supports 1-to-1 mapping, "
                    f"trying to map {here} to {there} and {earlier[here]}"
                )
        self._set_device_map(to, pairs)

    def set_devices(self, devices: list[Device]) -> None:
        self.devices = [_to_device(device) for device in devices]
