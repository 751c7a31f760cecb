"""Devices: how many, which is current, what they are, and their lazy initialization.

Source: Ascend/pytorch:torch_npu/npu/__init__.py and utils.py.
"""

import os
import re
import threading
import uuid
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from npusim import config, events, hardware
from npusim._core import core
from npusim.engine import state
from npusim.hardware import errors, gate
from npusim.hardware.errors import Code, Failure, Module
from npusim.hardware.registry import declare
from npusim.hardware.rule import Rule, Witness

_FORKED = declare(
    Rule(
        "use-after-fork",
        what=(
            "A process that is forked after its parent has initialized the device cannot use the "
            "device."
        ),
        sources=("Ascend/pytorch:torch_npu/npu/__init__.py",),
        remedy=(
            'Start the process with multiprocessing.get_context("spawn"), or fork before the '
            "first use of the device."
        ),
        witness=Witness(
            "torch.npu.init()\n"
            "if pid := os.fork():\n"
            "    os._exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))\n"
            "torch.npu.init()",
            "if pid := os.fork():\n"
            "    os._exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))\n"
            "torch.npu.init()",
        ),
        final=True,
    )
)
_NONE_VISIBLE = declare(
    Rule(
        "no-visible-device",
        what=(
            "The device cannot be initialized when ASCEND_RT_VISIBLE_DEVICES leaves no device "
            "visible."
        ),
        sources=(
            "Ascend/pytorch:torch_npu/npu/__init__.py",
            "Ascend/pytorch:torch_npu/csrc/core/npu/NPUErrorCodes.h",
        ),
        remedy=(
            "ASCEND_RT_VISIBLE_DEVICES leaves no device visible. Unset it, or list devices that "
            "exist."
        ),
        witness=Witness.varying(
            'os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "$"\ntorch.npu.init()', "", "0"
        ),
        final=True,
    )
)
_ORDER = declare(
    Rule(
        "visible-devices-order",
        what=(
            "The devices in ASCEND_RT_VISIBLE_DEVICES must be in ascending order. If they are "
            "not, torch.npu.is_available() is False, and the device cannot be initialized."
        ),
        sources=("gpustack/gpustack#2527", "agentscope-ai/Trinity-RFT#618"),
        remedy="Sort the devices in ASCEND_RT_VISIBLE_DEVICES.",
        witness=Witness.varying(
            'os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "$"\ntorch.npu.init()', "1,0", "0,1"
        ),
        evidence="message",
    )
)
_ARGUMENT = declare(
    Rule(
        "device-argument",
        what="A device argument of torch.npu must name an NPU that is visible.",
        sources=(
            "Ascend/pytorch:torch_npu/npu/__init__.py",
            "Ascend/pytorch:torch_npu/npu/utils.py",
        ),
        remedy="Give an NPU whose index is below torch.npu.device_count().",
        witness=Witness.varying("torch.npu.get_device_name($)", "99", "0"),
        final=True,
    )
)


Device = torch.device | str | int | None


class Initializing:
    """Published before the device counts as initialized, so an error leaves it as it was."""


_deferred: list[Callable[[], object]] = []
_lock = threading.RLock()


def _out_of_order(visible: list[int]) -> bool:
    return visible != sorted(visible) and not (core.is_initialized() or core.is_forked())


def device_count() -> int:
    count = len(visible := state.visible_devices())
    if _out_of_order(visible):
        # Many programs now choose the CPU without a word, so the advice tells the user why.
        hidden = gate.advise(_ORDER, kind="differs") and not config.current().keep_going
        count = 0 if hidden else count
    core.set_device_count(count)
    return count


def is_available() -> bool:
    return device_count() > 0


def is_initialized() -> bool:
    return core.is_initialized()


def _is_in_bad_fork() -> bool:
    return core.is_forked()


def _lazy_init() -> None:
    if core.is_initialized():
        return
    if core.is_forked():
        gate.stop(
            _FORKED,
            Failure(
                "Cannot re-initialize NPU in forked subprocess. To use NPU with multiprocessing, "
                "you must use the 'spawn' start method"
            ),
        )
    with _lock:
        if core.is_initialized():
            return
        if _out_of_order(state.visible_devices()):
            detail = (
                "[Error]: The device is unavailable.\nEE1001: The argument is invalid.Reason: set "
                f"ASCEND_RT_VISIBLE_DEVICES:{os.environ['ASCEND_RT_VISIBLE_DEVICES']} error, it "
                "must be configured in ascending order"
            )
            call = "aclrtGetDeviceCount(&device_count)"
            gate.refuse(_ORDER, errors.call_failed(call, 207004, detail))
        if not is_available():
            gate.stop(_NONE_VISIBLE, errors.call_failed("aclrtSetDevice(0)", 107001))
        events.publish(Initializing())
        state.fix_visible_devices()
        core.mark_initialized()
        while _deferred:
            _deferred.pop(0)()


def init() -> None:
    _lazy_init()


def _lazy_call(cb: Callable[[], object]) -> None:
    if core.is_initialized():
        cb()
    else:
        _deferred.append(cb)


def _get_device_index(device: Any, optional: bool = False, allow_cpu: bool = False) -> int:
    if isinstance(device, int):
        return device
    if isinstance(device, DeviceContext):
        return device.idx
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if allow_cpu and device.type == "cpu":
            return -1
        if device.type != "npu":
            message = f"Expected a npu{' or cpu' * allow_cpu} device, but got: {device}"
            gate.stop(_ARGUMENT, errors.coded(message, Module.PTA, Code.VALUE, ValueError))
        if device.index is not None:
            return device.index
    if not optional:
        raise ValueError(
            f"Expected a torch.device with a specified index or an integer, but got:{device}"
        )
    return core.current_device()


def index_of(device: Any) -> int:
    """The index that an optional device argument names."""
    return _get_device_index(device, optional=True)


def existing_index(device: Any, what: str = "device") -> int:
    """As in torch_npu, asking for the current device initializes the device. An index does not."""
    named = torch.device(device) if isinstance(device, str) else device
    index = index_of(named)
    if named is None or (isinstance(named, torch.device) and named.index is None):
        _lazy_init()
    if not 0 <= index < device_count():
        gate.stop(
            _ARGUMENT, errors.coded(f"Invalid {what} id", Module.PTA, Code.VALUE, AssertionError)
        )
    return index


def current_device() -> int:
    _lazy_init()
    return core.current_device()


def set_device(device: Any) -> None:
    index = index_of(device)
    if index >= 0:
        _lazy_init()
        core.set_device(index)


def exchange_device(index: int) -> int:
    """Makes a device current and returns the one that was; a negative index changes nothing."""
    if index < 0:
        return -1
    previous = current_device()
    core.set_device(index)
    return previous


class DeviceContext:
    """`torch.npu.device`: makes a device current for a block."""

    def __init__(self, device: Any) -> None:
        self.idx = index_of(device)
        self.prev_idx = -1

    def __enter__(self) -> None:
        self.prev_idx = exchange_device(self.idx)

    def __exit__(self, *args: object) -> None:
        exchange_device(self.prev_idx)


class device_of(DeviceContext):
    def __init__(self, obj: Any) -> None:
        super().__init__(obj.get_device() if obj.device.type == "npu" else -1)


def synchronize(device: Device = None) -> None:
    _lazy_init()
    core.synchronize(max(index_of(device), -1))


@dataclass(frozen=True)
class _NPUDeviceProperties:
    """Source: torch_npu/csrc/npu/Module.cpp, which leaves the fields from CUDA unset."""

    name: str
    total_memory: int
    cube_core_num: int
    vector_core_num: int
    L2_cache_size: int
    uuid: uuid.UUID
    multi_processor_count: int
    major: None = None
    minor: None = None
    is_multi_gpu_board: None = None
    is_integrated: None = None
    max_threads_per_multi_processor: None = None
    warp_size: None = None
    regs_per_multiprocessor: None = None
    gcnArchName: None = None

    def __repr__(self) -> str:
        return (
            f"_NPUDeviceProperties(name='{self.name}', total_memory={self.total_memory >> 20}MB, "
            f"cube_core_num={self.cube_core_num}, vector_core_num={self.vector_core_num}, "
            f"uuid={self.uuid}, L2_cache_size={self.L2_cache_size >> 20}MB)"
        )


def get_device_name(device_name: Device = None) -> str:
    existing_index(device_name)
    return hardware.current().name


def utilization(device: Any = None) -> int:
    """The simulated device is always idle, as `npu-smi` shows it, since the host does its work."""
    existing_index(device)
    _lazy_init()
    return 0


def get_device_properties(device_name: Device = None) -> _NPUDeviceProperties:
    index = existing_index(device_name)
    _lazy_init()
    chip = hardware.current()
    identity = f"npusim/{os.uname().nodename}/{state.visible_devices()[index]}"
    return _NPUDeviceProperties(
        chip.name,
        state.capacity(),
        chip.cube_cores,
        chip.vector_cores,
        chip.l2_cache,
        uuid.uuid5(uuid.NAMESPACE_OID, identity),
        chip.vector_cores,
    )


def get_device_capability(device: Device = None) -> tuple[int, int] | None:
    text = os.environ.get("TORCH_NPU_DEVICE_CAPABILITY", "")
    found = re.fullmatch(r"(\d+)\.(\d+)", text)
    if text and not found:
        note = f"can't parse TORCH_NPU_DEVICE_CAPABILITY, {text!r}: write it as 'major.minor'"
    else:
        note = "is only for compatibility with PyTorch: it returns TORCH_NPU_DEVICE_CAPABILITY"
    warnings.warn(f"torch.npu.get_device_capability {note}", stacklevel=2)
    return (int(found[1]), int(found[2])) if found else None


def can_device_access_peer(device_id: Device, peer_device_id: Device) -> bool:
    return existing_index(device_id) != existing_index(peer_device_id, "peer device")


def get_soc_version() -> int:
    return hardware.current().soc_version


def is_bf16_supported(including_emulation: bool = False) -> bool:
    return hardware.target().has("bfloat16")


capacity, visible_devices = state.capacity, state.visible_devices
