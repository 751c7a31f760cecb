"""Private formats. A storage gets the format's label and size; its bytes stay in logical order.

Source: Ascend/pytorch:torch_npu/csrc/aten/common/FormatCastKernelNpu.cpp, and
torch_npu/csrc/framework/FormatHelper.cpp and InferFormat.cpp.
"""

import enum
import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from npusim import hardware
from npusim._core import core
from npusim.engine import policy, state
from npusim.hardware import errors, gate
from npusim.hardware.errors import Code, Failure, Module
from npusim.hardware.registry import declare
from npusim.hardware.rule import Rule, Witness
from npusim.hardware.targets import Targets

_ARGUMENT = declare(
    Rule(
        "format-argument",
        what=(
            "Only a device tensor has a format. A format must be one that torch_npu knows, and a "
            "tiled format takes at most its own number of dimensions."
        ),
        sources=(
            "Ascend/pytorch:torch_npu/csrc/framework/FormatHelper.cpp",
            "Ascend/pytorch:torch_npu/csrc/aten/common/FormatCastKernelNpu.cpp",
        ),
        remedy=(
            "Give a tensor that is on the NPU, and a member of torch_npu.Format that suits its "
            "shape."
        ),
        witness=Witness.varying(
            'torch_npu.get_npu_format(torch.ones(2, device="$"))', "cpu", "npu"
        ),
        final=True,
    )
)
_STRIDED = declare(
    Rule(
        "format-cast-strided",
        what="`npu_format_cast` cannot take a tensor in a private format that is not contiguous.",
        sources=("Ascend/pytorch:torch_npu/csrc/aten/common/FormatCastKernelNpu.cpp",),
        remedy="Cast the tensor first, and then transpose or slice it.",
        witness=Witness.varying(
            "torch_npu.npu_format_cast(x$, 2)",
            ".t()",
            "",
            setup="x = torch_npu.npu_format_cast(torch.ones(16, 32).half().npu(), 29)",
        ),
        targets=Targets(families=("950",)),
    )
)


class Format(enum.IntEnum):
    """How a tensor is laid out on the device."""

    UNDEFINED = -1
    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    NC1HWC0_C04 = 12
    HWCN = 16
    NDHWC = 27
    FRACTAL_NZ = 29
    NCDHW = 30
    NDC1HWC0 = 32
    FRACTAL_Z_3D = 33
    NC = 35
    NCL = 47
    FRACTAL_NZ_C0_16 = 50
    FRACTAL_NZ_C0_32 = 51
    FRACTAL_NZ_C0_2 = 52
    FRACTAL_NZ_C0_4 = 53
    FRACTAL_NZ_C0_8 = 54

    def __str__(self) -> str:
        return self.name


BASE_FORMATS = frozenset({Format.ND, Format.NCHW, Format.NHWC, Format.NCDHW})
_TILE = 16
# For each tiled format: its rank, and which dimensions are padded to whole tiles.
_TILED = {
    Format.NC1HWC0: (4, (1,)),
    Format.FRACTAL_Z: (4, (0, 1)),
    Format.NDC1HWC0: (5, (1,)),
    Format.FRACTAL_Z_3D: (5, (0, 1)),
}
_warned: set[str] = set()


def _warn_once(text: str) -> None:
    if text not in _warned:
        _warned.add(text)
        warnings.warn(text, stacklevel=2)


def _base_format(rank: int) -> Format:
    return {4: Format.NCHW, 5: Format.NCDHW}.get(rank, Format.ND)


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def _storage_elements(sizes: Sequence[int], format: Format, itemsize: int) -> int:
    if format.name.startswith("FRACTAL_NZ"):
        named = format.name.partition("_C0_")[2]
        columns = int(named) if named else 32 if itemsize == 1 else _TILE
        return math.prod(sizes[:-2]) * _round_up(sizes[-2], _TILE) * _round_up(sizes[-1], columns)
    if format not in _TILED:
        return math.prod(sizes)
    rank, padded = _TILED[format]
    if len(sizes) > rank:
        message = (
            f"dims of NCHW shape should not be greater than 4, which is {len(sizes)}"
            if rank == 4
            else f"dim ({list(sizes)}) cannot convert to {format.name.replace('FRACTAL_Z', 'FZ')}"
        )
        gate.stop(_ARGUMENT, Failure(message))
    full = [*[1] * (len(sizes) < rank), *sizes, *[1] * rank][:rank]
    return math.prod(_round_up(n, _TILE) if dim in padded else n for dim, n in enumerate(full))


def _known(format: Any) -> Format:
    try:
        return Format(format)
    except ValueError:
        gate.stop(_ARGUMENT, Failure(f"unknown format type:{format}"))


def _granted(format: Format, rank: int, allowed: bool) -> Format:
    """The format that a tensor gets when this one is asked for."""
    if format not in BASE_FORMATS and not allowed:
        _warn_once(
            "Cannot create tensor with internal format while allow_internal_format=False, tensor "
            "will be created with base format."
        )
        return _base_format(rank) if format in _TILED else Format.ND
    if format.name.startswith("FRACTAL_NZ") and rank < 2:
        _warn_once(
            "Cannot create tensor with NZ format while dim < 2, tensor will be created with ND "
            "format."
        )
        return Format.ND
    if format == Format.NCDHW or (format == Format.NCHW and rank != 4) or rank == 0:
        return _base_format(rank)
    return format


def _check_on_device(tensor: torch.Tensor) -> None:
    if tensor.device.type not in ("npu", "meta"):
        message = "Expected NPU tensor, please check whether the input tensor device is correct."
        gate.stop(_ARGUMENT, errors.coded(message, Module.PTA, Code.PARAM))


def get_npu_format(tensor: torch.Tensor) -> Format:
    """The format of the tensor's storage."""
    _check_on_device(tensor)
    return Format(core.format_of(tensor))


def get_storage_size(tensor: torch.Tensor) -> int:
    _check_on_device(tensor)
    return int(tensor.untyped_storage().nbytes()) // tensor.element_size()


def _allocate(
    sizes: Sequence[int],
    format: Format,
    like: torch.Tensor,
    strides: Sequence[int] = (),
    storage_sizes: Sequence[int] = (),
) -> torch.Tensor:
    elements = _storage_elements(storage_sizes or sizes, format, like.element_size())
    storage = like.new_empty(elements).untyped_storage()
    tensor = like.new_empty(0).set_(storage, 0, sizes, strides)
    if core.has_bytes(tensor):
        if format not in BASE_FORMATS:
            policy.add_rules("private-formats")
        core.set_format(storage, format)
    return tensor


def empty_with_format(
    size: Sequence[int],
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: Any = None,
    pin_memory: bool | None = None,
    acl_format: int = Format.ND,
    base_addr_aligned_kb: int | None = None,
) -> torch.Tensor:
    like = torch.empty(0, dtype=dtype, layout=layout, device=device, pin_memory=bool(pin_memory))
    _check_on_device(like)
    return _allocate(size, _granted(_known(acl_format), len(size), True), like)


def _casts_through_aclnn(format: Format) -> bool:
    """That path does not consult allow_internal_format."""
    return hardware.target().has("aclnn-format-cast") and format.name.startswith("FRACTAL_NZ")


def _storage_sizes(tensor: torch.Tensor) -> torch.Size:
    """The legacy cast looks at the shape that a view's storage was made with."""
    base = tensor._base
    if base is not None and base.numel() == tensor.numel() and _has_legacy_cast():
        return base.shape
    return tensor.shape


def _has_legacy_cast() -> bool:
    return hardware.target().has("legacy-kernels")


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, format: Format) -> torch.Tensor:
        dense = torch.ops.aten.is_non_overlapping_and_dense(tensor)
        strides = tensor.stride() if dense else ()
        result = _allocate(tensor.shape, format, tensor, strides, _storage_sizes(tensor))
        core.launch(
            "npu::npu_format_cast", torch.Tensor.copy_, [result, tensor], ["overwritten", "moved"]
        )
        return result

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


def npu_format_cast(tensor: torch.Tensor, acl_format: int | torch.Tensor) -> torch.Tensor:
    current = get_npu_format(tensor)
    wanted = get_npu_format(acl_format) if torch.is_tensor(acl_format) else _known(acl_format)
    if wanted == current:
        return tensor
    if not core.has_bytes(tensor):
        return tensor.clone()
    if wanted in BASE_FORMATS and current in BASE_FORMATS:
        core.set_format(tensor.untyped_storage(), wanted)
        return tensor
    if current not in BASE_FORMATS and not tensor.is_contiguous() and not _has_legacy_cast():
        message = (
            "npu_format_cast aclnn interface does not support non-contiguous tensor with internal "
            f"format {current}."
        )
        gate.refuse(_STRIDED, errors.coded(message, Module.OPS, Code.NOT_SUPPORT))
    allowed = state.internal_format() or _casts_through_aclnn(wanted)
    granted = _granted(wanted, len(_storage_sizes(tensor)), allowed)
    result: torch.Tensor = _Cast.apply(tensor, granted)
    return result


def npu_format_cast_(tensor: torch.Tensor, acl_format: int | torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        cast = npu_format_cast(tensor, acl_format)
        return tensor if cast is tensor else tensor.set_(cast)  # type: ignore[call-overload]
