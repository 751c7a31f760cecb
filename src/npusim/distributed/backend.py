"""The classes that programs see. Making the first backend builds backend.cpp, once."""

import functools
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend

from npusim._core import build
from npusim.distributed import windows
from npusim.distributed.group import Group

# Source: Ascend/pytorch:torch_npu/csrc/distributed/Init.cpp
_ATTRIBUTES = """
    options get_hccl_comm get_hccl_comm_name _set_hccl_comm_name _get_stream_id get_coll_stream_id
    get_p2p_stream_id _set_default_timeout _add_ephemeral_timeout _group_start _group_end
"""
_OPERATIONS = "batch_isend_irecv reduce_scatter_tensor_uneven all_gather_into_tensor_uneven"

# While a backend's Python object is alive, torch hands out that same one.
_groups: dict[Backend, Group] = {}


@functools.cache
def _extension() -> Any:
    Backend.__getattr__ = _attribute  # type: ignore[attr-defined]
    if inherited := vars(Backend).get("options"):  # From torch 2.14, and it would hide ours.
        Backend.options = property(  # type: ignore[assignment, method-assign]
            lambda backend: (
                _groups[backend].options if backend in _groups else inherited.fget(backend)
            )
        )
    return build.load("hccl", Path(__file__).with_suffix(".cpp"))


def _attribute(backend: Backend, name: str) -> Any:
    """ProcessGroupHCCL's own attributes: in Python our backends are of torch's base class."""
    if group := _groups.get(backend):
        if name == "_group":
            return group
        if name in _ATTRIBUTES.split():
            return getattr(group, name)
        if name in _OPERATIONS.split():
            return functools.partial(_issue, group, name)
        if name in windows.METHODS:
            return getattr(windows.of(group), name)
    raise AttributeError(f"{type(backend).__name__!r} object has no attribute {name!r}")


def _issue(group: Group, name: str, *args: Any, **kwargs: Any) -> dist.Work:
    return dist.Work.unbox(_extension().work(group.rank, getattr(group, name)(*args, **kwargs)))


class Options(Backend.Options):
    """Of these, the timeout, and the name and the buffer in `hccl_config` have an effect here."""

    def __init__(self) -> None:
        super().__init__("hccl")
        self.op_timeout = timedelta(minutes=30)
        self.is_high_priority_stream = False
        self.global_ranks_in_group: list[int] = []
        self.hccl_config: dict[str, Any] = {}
        self.group_id = ""


class _BackendType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Backend) and instance in _groups


class ProcessGroupHCCL(metaclass=_BackendType):
    Options = Options
    _group_class = Group
    """`npusim fit --ranks` puts another here."""

    def __new__(cls, store: dist.Store, rank: int, size: int, timeout: Any = None) -> Any:
        """`timeout` may be the Options instead."""
        options = timeout if isinstance(timeout, Options) else Options()
        if isinstance(timeout, timedelta):
            options._timeout = timeout
        _extension()  # The build must not count against the timeout of the other ranks' calls.
        return backend_of(cls._group_class(store, rank, size, options))


def backend_of(group: Group, delegate: object = None) -> Any:
    """A c10d backend that passes its calls to the group, or to `delegate`."""
    boxed = _extension().process_group(group.rank, group.size, delegate or group)
    backend = dist.ProcessGroup.unbox(boxed)._get_backend(torch.device("npu"))
    _groups[backend] = group
    group.on_close = functools.partial(_forget, group.link)
    return backend


def _forget(link: object) -> None:
    for backend in [backend for backend, group in _groups.items() if group.link is link]:
        del _groups[backend]
