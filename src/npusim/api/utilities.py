"""The helpers of torch_npu.utils. Source: Ascend/pytorch:torch_npu/utils/."""

import logging
import os
import pickle
import shutil
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from npusim import hardware
from npusim.hardware import errors, gate
from npusim.hardware.errors import Code, Module, NotSimulated
from npusim.hardware.registry import declare
from npusim.hardware.rule import Rule, Witness
from npusim.hardware.targets import Targets

_ARGUMENT = declare(
    Rule(
        "utility-argument",
        what=(
            "A range of cores is a list of the first core and the last. A path that is removed "
            "must be a folder that the process may remove."
        ),
        sources=(
            "Ascend/pytorch:torch_npu/utils/affinity.py",
            "Ascend/pytorch:torch_npu/utils/_path_manager.py",
        ),
        remedy="Correct the argument that the message names.",
        witness=Witness.varying("torch_npu.utils.set_thread_affinity($)", "[3, 0]", "[0, 3]"),
        final=True,
    )
)
_SAVE_ASYNC = declare(
    Rule(
        "save-async-format",
        what="save_async writes only torch's zip format.",
        sources=("Ascend/pytorch:torch_npu/utils/serialization.py",),
        remedy="Leave _use_new_zipfile_serialization at True, or call torch.save.",
        witness=Witness.varying(
            "import io\n"
            "torch_npu.utils.save_async(1, io.BytesIO(), _use_new_zipfile_serialization=$)",
            "False",
            "True",
        ),
    )
)
_LINK = declare(
    Rule(
        "symbolic-link-path",
        what="PathManager refuses a path that is a symbolic link. Later releases only warn.",
        sources=("Ascend/pytorch:torch_npu/utils/_path_manager.py",),
        remedy="Give the path that the link points to.",
        witness=Witness.varying(
            "import tempfile\n"
            "from torch_npu.utils._path_manager import PathManager\n"
            "with tempfile.TemporaryDirectory() as folder:\n"
            '    os.symlink(folder, f"{folder}/link")\n'
            '    PathManager.make_dir_safety(f"{folder}/$")',
            "link",
            "new",
        ),
        targets=Targets(torch_npu_before="2.13.0"),
    )
)


_original_affinity: set[int] = set()
logged_variables: set[str] = set()


def set_thread_affinity(core_range: Any = None) -> None:
    """Binds this thread to the cores `[first, last]`, or to a list of such ranges."""
    if core_range is None:
        return reset_thread_affinity()
    is_one = isinstance(core_range, list) and all(isinstance(each, int) for each in core_range)
    ranges = [core_range] if is_one or not isinstance(core_range, list) else core_range
    cores: set[int] = set()
    for bounds in ranges:
        if not isinstance(bounds, list) or len(bounds) != 2:
            gate.stop(
                _ARGUMENT,
                errors.coded(
                    f"Invalid core range: {core_range}", Module.PTA, Code.PARAM, ValueError
                ),
            )
        if not all(isinstance(each, int) for each in bounds) or not 0 <= bounds[0] <= bounds[1]:
            message = f"Invalid core range values: {bounds}"
            gate.stop(_ARGUMENT, errors.coded(message, Module.PTA, Code.VALUE, ValueError))
        cores.update(range(bounds[0], min(bounds[1] + 1, os.cpu_count() or 1)))
    if not _original_affinity:
        _original_affinity.update(os.sched_getaffinity(0))
    # A program written for a 192-core server names cores that this machine may lack.
    if usable := cores & _original_affinity:
        os.sched_setaffinity(0, usable)


def reset_thread_affinity() -> None:
    if _original_affinity:
        os.sched_setaffinity(0, _original_affinity)


def save_async(
    obj: object,
    f: Any,
    pickle_module: Any = pickle,
    pickle_protocol: int = torch.serialization.DEFAULT_PROTOCOL,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
    model: torch.nn.Module | None = None,
) -> None:
    """Like all work here, the save is done by the time that the call returns."""
    if not _use_new_zipfile_serialization:
        message = 'torch_npu.save_async needs "_use_new_zipfile_serialization = True"'
        gate.refuse(_SAVE_ASYNC, errors.coded(message, Module.PTA, Code.PARAM))
    torch.save(
        obj,
        f,
        pickle_module,
        pickle_protocol,
        _use_new_zipfile_serialization,
        _disable_byteorder_record,
    )


def log_variable_once(key: str, val: object) -> None:
    if key not in logged_variables:
        logged_variables.add(key)
        logging.getLogger("torch_npu.env").info("get env %s = %s", key, val)


def empty_strided(sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(sizes, strides, dtype=dtype, device="npu")


class PathManager:
    """The part of it that checks, makes and removes files."""

    @staticmethod
    def _check(path: str) -> str:
        if os.path.islink(path):
            if _LINK.targets.include(hardware.target()):
                message = f"Invalid path is a soft chain: {path}"
                gate.refuse(_LINK, errors.coded(message, Module.PTA, Code.UNAVAIL))
            else:
                warnings.warn(f"The path is a symbolic link: {path}", stacklevel=3)
        return path

    @classmethod
    def _check_access(cls, path: str, mode: int) -> None:
        if not os.path.exists(path):
            gate.stop(_ARGUMENT, errors.Failure(f"The path does not exist: {path}"))
        if not os.access(cls._check(path), mode):
            warnings.warn(f"The path permission check failed: {path}", stacklevel=3)

    @classmethod
    def check_directory_path_readable(cls, path: str) -> None:
        cls._check_access(path, os.R_OK)

    @classmethod
    def check_directory_path_writeable(cls, path: str) -> None:
        cls._check_access(path, os.W_OK)

    @classmethod
    def make_dir_safety(cls, path: str) -> None:
        os.makedirs(cls._check(path), mode=0o750, exist_ok=True)

    @classmethod
    def remove_path_safety(cls, path: str) -> None:
        if os.path.exists(cls._check(path)):
            try:
                shutil.rmtree(path)
            except OSError:
                message = f"Failed to remove path: {path}"
                gate.stop(_ARGUMENT, errors.coded(message, Module.PTA, Code.SYSCALL))

    @classmethod
    def remove_file_safety(cls, file: str) -> None:
        if os.path.exists(cls._check(file)):
            os.remove(file)


class FlopsCounter:
    def __init__(self) -> None:
        raise NotSimulated("FlopsCounter is not simulated: use torch.utils.flop_counter")


def NpuExtension(*args: Any, **kwargs: Any) -> None:
    raise NotSimulated("npusim cannot build or run C++ extensions for the NPU")
