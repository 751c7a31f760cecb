"""What ProcessGroupHCCL refuses.

Source: Ascend/pytorch:torch_npu/csrc/distributed/ProcessGroupHCCL.cpp and HCCLUtils.cpp.
"""

import warnings
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from npusim import hardware
from npusim._core import core
from npusim.api.npu import options
from npusim.api.npu.formats import BASE_FORMATS
from npusim.hardware import gate
from npusim.hardware.errors import Code, Failure, Module, coded
from npusim.hardware.registry import declare
from npusim.hardware.rule import Rule, Witness

_REDUCIBLE = {
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32),
}
_REDUCIBLE_WITH_64_BITS = {torch.uint64, torch.float64}
_ONLY_MOVABLE = {
    torch.uint8: "at::kByte/at::kBool",
    torch.bool: "at::kByte/at::kBool",
    torch.uint16: "at::ScalarType::UInt16",
    torch.uint32: "at::ScalarType::UInt32",
    torch.uint64: "at::ScalarType::UInt64",
    torch.float64: "at::kDouble",
    torch.float8_e4m3fn: "at::ScalarType::Float8_e4m3fn",
    torch.float8_e5m2: "at::ScalarType::Float8_e5m2",
}
_UNKNOWN_DTYPE = "Unsupported data type for HCCL process group"
_ALIGNMENT = 512
_OPS = {op.value: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}
Op = tuple[int, float]
"""The number of a ReduceOp, and the factor of PREMUL_SUM."""

_SOURCE = "Ascend/pytorch:torch_npu/csrc/distributed/ProcessGroupHCCL.cpp"
_ARGUMENTS = declare(
    Rule(
        "hccl-arguments",
        what="HCCL refuses a call whose tensors do not fit each other or the size of the group.",
        sources=(_SOURCE,),
        remedy="Correct the sizes, dtypes or devices as the message says.",
        witness=Witness.varying(
            "dist.all_gather_into_tensor(torch.ones($).npu(), torch.ones(2).npu())", 3, 2, ranks=1
        ),
        final=True,
    )
)
_DTYPE = declare(
    Rule(
        "hccl-dtype",
        what="HCCL moves no complex tensors, and it reduces fewer dtypes than it moves.",
        sources=(_SOURCE, "Ascend/pytorch:torch_npu/csrc/distributed/HCCLUtils.cpp"),
        remedy="Convert the tensor to float32, bfloat16, int32 or int64 before the collective.",
        witness=Witness.varying(
            "dist.reduce_scatter_tensor(*[torch.ones(2).to(torch.$).npu() for _ in 'ab'])",
            "uint8",
            "int32",
            ranks=1,
        ),
    )
)
_BITWISE = declare(
    Rule(
        "hccl-bitwise-reduction",
        what="HCCL has no bitwise reductions.",
        sources=(_SOURCE,),
        remedy="For flags, use MIN or MAX. Otherwise gather the tensors and combine them yourself.",
        witness=Witness.varying(
            "dist.all_reduce(torch.ones(2).int().npu(), dist.ReduceOp.$)", "BAND", "MIN", ranks=1
        ),
    )
)
_CONTIGUOUS = declare(
    Rule(
        "hccl-contiguous",
        what="HCCL takes only tensors whose elements lie next to each other in memory.",
        sources=(_SOURCE,),
        remedy="Call .contiguous() on the tensor before the collective.",
        witness=Witness.varying(
            "dist.all_reduce(torch.ones(2, 3).npu().t()$)", "", ".contiguous()", ranks=1
        ),
    )
)
_GATHER = declare(
    Rule(
        "hccl-gather",
        what="The backend has no gather, except in compatible mode on the A2 and the A3.",
        sources=(_SOURCE,),
        remedy="Call dist.gather, which torch_npu builds on all_gather, or call all_gather.",
        witness=Witness.varying(
            "x, y = torch.ones(2).npu(), torch.ones(2).npu()\n$",
            "dist.group.WORLD.gather([[y]], [x]).wait()",
            "dist.all_gather([y], x)",
            ranks=1,
        ),
    )
)
_ANY_SOURCE = declare(
    Rule(
        "hccl-receive-from-any",
        what="HCCL cannot receive from a rank that is not named.",
        sources=(_SOURCE,),
        remedy="Give recv or irecv the rank that sends, as src.",
        witness=Witness.varying(
            "x = torch.ones(2).npu()\ndist.$", "recv(x)", "broadcast(x, src=0)", ranks=1
        ),
        final=True,
    )
)
_CONNECTION = declare(
    Rule(
        "hccl-connection-lost",
        what="A call fails when another rank has gone, or does not answer within the timeout.",
        sources=(
            _SOURCE,
            "Ascend/pytorch:docs/zh/user_guide/troubleshooting/troubleshooting_cases/HCCL_timeout.md",
        ),
        remedy="Look for an earlier error on the other ranks, or give the group a longer timeout.",
        witness=Witness.varying(
            "if dist.get_rank() in $:\n    dist.all_reduce(torch.ones(2).npu(), group=group)\n"
            "    torch.npu.synchronize()",
            [0],
            [0, 1],
            setup="import datetime\ngroup = dist.new_group(timeout=datetime.timedelta(seconds=10))",
            ranks=2,
        ),
        final=True,
    )
)


def unpack(op: Any) -> Op:
    """What backend.cpp makes of a ReduceOp."""
    kind, factor = op.__getstate__()
    return int(kind), 1.0 if factor is None else float(factor)


class Reduction(NamedTuple):
    op: str
    """SUM, PRODUCT, MIN, MAX or AVG."""
    factor: float | None = None
    """What PREMUL_SUM multiplies this rank's input by."""


_CONFIG_TEXTS = [
    "group_name",
    "hccl_algo",
    "hccl_buffer_name",
    "hccl_retry_enable",
    "hccl_retry_params",
]
_CONFIG_NUMBERS = [
    "hccl_buffer_size",
    "hccl_exec_timeout",
    "hccl_job_id",
    "hccl_op_expansion_mode",
    "hccl_sdma_qos",
    "hccl_world_rank_id",
    "qos_service_level",
    "qos_traffic_class",
]

on_host: ContextVar[bool] = ContextVar("on_host", default=False)
"""True while a group stands for gloo, to which HCCL's rules do not apply."""


def check(condition: Any, message: str, code: Code = Code.PARAM, rule: Rule = _ARGUMENTS) -> None:
    if not condition and not on_host.get():
        gate.refuse(rule, coded(message, Module.DIST, code))


def movable(tensor: Tensor) -> None:
    known = tensor.dtype in _REDUCIBLE or tensor.dtype in _ONLY_MOVABLE
    check(known, _UNKNOWN_DTYPE, Code.NOT_SUPPORT, _DTYPE)


def refuse_gather() -> None:
    check(False, "ProcessGroupHCCL does not support gather", Code.NOT_SUPPORT, _GATHER)


def refuse_any_source() -> NoReturn:
    message = "ProcessGroupHCCL does not support recv"
    gate.stop(_ANY_SOURCE, coded(message, Module.DIST, Code.NOT_SUPPORT))


def connection_lost(detail: str) -> NoReturn:
    message = f"HCCL error: {detail}\nEI0002: The wait execution of the Notify register times out."
    failure = coded(message, Module.DIST, Code.HCCL, dist.DistBackendError)
    gate.stop(_CONNECTION, failure)


def on_device(tensor: Tensor) -> None:
    dense = tensor.device.type == "npu" and tensor.layout == torch.strided
    check(dense, "Tensors must be NPU and dense", Code.TYPE)
    check(
        not tensor.storage_offset() or core.format_of(tensor) in BASE_FORMATS,
        "For a tensor of internal format, it's storage_offset must be 0",
        Code.NOT_SUPPORT,
        _CONTIGUOUS,
    )


def buffer(tensor: Tensor) -> None:
    on_device(tensor)
    contiguous = (
        tensor.is_contiguous()
        or tensor.is_contiguous(memory_format=torch.channels_last)
        or tensor.is_contiguous(memory_format=torch.channels_last_3d)
    )
    check(contiguous, "Tensors must be contiguous", Code.TYPE, _CONTIGUOUS)


def only(tensors: Sequence[Tensor]) -> Tensor:
    check(tensors, "Tensor list must be nonempty")
    check(len(tensors) == 1, "Tensors must be on distinct NPU devices", Code.TYPE)
    buffer(tensors[0])
    return tensors[0]


def alike(tensors: Sequence[Tensor]) -> None:
    check(tensors, "Tensor list must be nonempty")
    for tensor in tensors:
        on_device(tensor)
        check(tensor.dtype == tensors[0].dtype, "Tensors must have identical type", Code.TYPE)
        dense = tensor.is_contiguous() or torch.ops.aten.is_non_overlapping_and_dense(tensor)
        check(dense, "Tensors must be non-overlapping and dense", Code.TYPE, _CONTIGUOUS)
        check(tensor.device == tensors[0].device, "Tensors must be on same NPU device", Code.TYPE)


def config_types(config: dict[str, Any]) -> None:
    """torch_npu reads `hccl_config` when it makes a communicator."""
    for key, value in config.items():
        if key in _CONFIG_TEXTS:
            check(isinstance(value, str), f"Value type of {key} should be string.", Code.TYPE)
        elif key in _CONFIG_NUMBERS:
            check(isinstance(value, int), f"Value type of {key} should be int.", Code.TYPE)
    timeout = config.get("hccl_exec_timeout")
    message = "Value type of hccl_exec_timeout exceeds INT32_MAX(2147483647)."
    check(not isinstance(timeout, int) or timeout < 2**31, message, Code.TYPE)


def joins_parts(parts: Sequence[Tensor]) -> bool:
    """Whether reduce_scatter reads its list as one run of elements, whatever its length."""
    alike = len({part.shape for part in parts}) == 1
    return alike and not on_host.get() and hardware.target().release_at_least("2.13.0")


def one_for_each_rank(parts: Sequence[Tensor], other: Tensor, size: int, call: str) -> None:
    check(
        len(parts) == size,
        "Tensor list input to scatter/gather must match number of collective participants",
    )
    check(
        parts[0].device == other.device,
        f"Corresponding input/output tensors to {call} must all reside on the same device",
    )


def gatherable(parts: Sequence[Tensor], tensor: Tensor) -> None:
    """Parts of one shape are compared with the input after both have been padded."""
    if all(part.shape == parts[0].shape for part in parts):
        unit = 1 if hardware.target().has("hccl-unpadded") else _ALIGNMENT
        same = -parts[0].nbytes // unit == -tensor.nbytes // unit
        check(same, "All tensor operands to scatter/gather must have the same size")


def reduction(function: str, tensor: Tensor, op: Op, widens: bool = False) -> Reduction:
    """`widens`: the function reduces bool and uint8 as int32."""
    if tensor.dtype not in _REDUCIBLE and tensor.dtype not in _ONLY_MOVABLE:
        gate.stop(_DTYPE, coded(_UNKNOWN_DTYPE, Module.DIST, Code.NOT_SUPPORT))
    dtype = torch.int32 if widens and tensor.dtype in (torch.bool, torch.uint8) else tensor.dtype
    wide = dtype in _REDUCIBLE_WITH_64_BITS and hardware.target().has("hccl-64-bit")
    if dtype not in _REDUCIBLE and not wide:
        message = f"HCCL {function}: Unsupported data type {_ONLY_MOVABLE[dtype]}"
        check(False, message, Code.NOT_SUPPORT, _DTYPE)
    name = _OPS.get(op[0], "UNUSED")
    too_new = name == "PREMUL_SUM" and not hardware.target().release.since("26.0")
    check(name != "UNUSED" and not too_new, "Unhandled ReduceOp", Code.NOT_FOUND)
    if name in ("BAND", "BOR", "BXOR"):
        failure = coded(f"Cannot use ReduceOp.{name} with HCCL", Module.DIST, Code.NOT_SUPPORT)
        (gate.stop if dtype.is_floating_point else gate.refuse)(_BITWISE, failure)
    if name == "PREMUL_SUM":
        message = "PreMulSum Data type must be half, float, bfloat16 or double"
        check(dtype.is_floating_point, message, Code.TYPE)
        return Reduction("SUM", op[1])
    # AVG of integers rounds toward zero: Ascend/pytorch:test/distributed/test_allreduce.py.
    return Reduction(name)


def splits(sizes: Sequence[int] | None, tensor: Tensor, size: int) -> list[int]:
    """The number of elements for each rank, given the rows."""
    rows = tensor.size(0)
    if not sizes:
        check(rows % size == 0, "Tensor's dim 0 does not divide equally across group size")
        sizes = [rows // size] * size
    check(len(sizes) == size, "Number of tensor splits not equal to group size", Code.TYPE)
    matches = sum(sizes) == rows and min(sizes) >= 0
    check(matches, "Split sizes doesn't match total dim 0 size", Code.TYPE)
    return [count * (tensor.numel() // max(rows, 1)) for count in sizes]


def rank(function: str, peer: int, size: int) -> None:
    if not 0 <= peer < size:
        raise RuntimeError(f"npusim: {function}: rank {peer} is not in a group of {size}")


def root_parts(
    function: str,
    lists: Sequence[Sequence[Tensor]],
    like: Tensor,
    is_root: bool,
    size: int,
    same_shape: bool = True,
) -> list[Tensor]:
    """The list that the root of a gather or a scatter passes, and the other ranks do not."""
    side = "output" if function == "gather" else "input"
    problem = None
    if not is_root:
        problem = f"requires empty {side} on non-root" if lists else None
    elif len(lists) != 1:
        problem = f"requires a single-element {side} list containing a list with {size} tensors."
    elif len(lists[0]) != size:
        problem = f"Incorrect {side} list size {len(lists[0])}. The group's size is {size}."
    else:
        for index, part in enumerate(lists[0]):
            if (part.dtype, part.device.type) != (like.dtype, like.device.type):
                problem = problem or f"invalid tensor type at index {index}"
            if same_shape and part.shape != like.shape:
                problem = problem or f"invalid tensor size at index {index}"
    if problem:
        gate.stop(_ARGUMENTS, Failure(f"ProcessGroupHCCL::{function}: {problem}", ValueError))
    return list(lists[0]) if is_root else []


def warn_of_emulated_gather() -> None:
    """Source: Ascend/pytorch:torch_npu/distributed/distributed_c10d.py"""
    message = "HCCL doesn't support gather at the moment. Implemented with allgather instead."
    warnings.warn(message, stacklevel=1)


def has_gather() -> bool:
    if on_host.get():
        return True
    return options.are_compatible_impl_enabled() and hardware.target().has("hccl-gather")
