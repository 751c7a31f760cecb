"""The results of a call on meta tensors. An error here makes the core run the real kernel."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from npusim.engine import interrupts
from npusim.hardware import gate

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_HARMLESS = 0.5
HOST_KERNEL = torch._C.DispatchKey.PrivateUse2
# The core's own host kernels, which give the same shapes as PyTorch's.
_IN_CPP = {"aten::native_dropout", "aten::zero_", "aten::fill_"}
# On meta tensors these give the shapes that CUDA would.
_CUDA_LIKE = {
    "aten::native_batch_norm",
    "aten::_native_batch_norm_legit",
    "aten::_native_batch_norm_legit_no_training",
    "aten::_batch_norm_no_update",
}
_MOST_STEPS = 100


class _OnMeta(TorchDispatchMode):
    """Keeps a kernel's own tensors off the host, and stops a kernel that loops over tiles."""

    steps = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.steps += not op.is_view
        if self.steps > _MOST_STEPS:
            raise NotImplementedError
        if kwargs and "device" in kwargs:
            kwargs = {**kwargs, "device": torch.device("meta")}
        return op(*args, **(kwargs or {}))


def to_meta(tree: Any) -> Any:
    return tree_map_only(Tensor, lambda x: x.to("meta") if x.dim() else x, tree)


def zeros_on_host(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).zero_() if x.is_meta else x


def harmless(x: Tensor) -> Tensor:
    """One element with the value that the core gives to a tensor of this dtype."""
    return torch.full((1,), _HARMLESS * (x.is_floating_point() or x.is_complex())).to(x.dtype)


def _selected(mask: Tensor) -> int:
    """A hollow mask selects everything, which needs the most memory."""
    return mask.numel() if mask.is_meta else int(mask.count_nonzero())


def _nonzero(x: Tensor) -> Tensor:
    return torch.empty(_selected(x), x.dim(), dtype=torch.int64, device="meta")


def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    mask = mask.expand(torch.broadcast_shapes(x.shape, mask.shape))
    return torch.empty(_selected(mask), dtype=x.dtype, device="meta")


def _index(x: Tensor, given: list[Tensor | None]) -> Any:
    indices: list[Tensor | None] = []
    for index in given:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            indices.append(to_meta(index))
        elif index.shape == x.shape[len(indices) : len(indices) + index.dim()]:
            indices += _nonzero(index).unbind(1)
        else:
            raise IndexError
    return torch.ops.aten.index.Tensor(x.to("meta"), indices)


def _embedding_bag(op: Any, weight: Tensor, *rest: Any) -> Any:
    """The sizes of what it saves depend on the CPU's choice of path, so it runs on one row."""
    zeros = tree_map_only(Tensor, zeros_on_host, (weight[:1], *rest))
    padding_row = [min(row, 0) for row in zeros[8:]]
    return to_meta(op(*zeros[:8], *padding_row))


_OWN: dict[str, Callable[..., Any]] = {
    "aten::_local_scalar_dense": lambda x: harmless(x).item(),
    "aten::equal": lambda x, y: x.shape == y.shape,
    "aten::_embedding_bag": functools.partial(_embedding_bag, torch.ops.aten._embedding_bag),
    "aten::_embedding_bag_forward_only": functools.partial(
        _embedding_bag, torch.ops.aten._embedding_bag_forward_only
    ),
    "aten::_convolution": lambda *args: torch.ops.aten.convolution(*args[:9]),
    "aten::nonzero": _nonzero,
    "aten::nonzero_static": lambda x, size, **_: x.new_empty(size, x.dim(), dtype=torch.int64),
    "aten::masked_select": _masked_select,
    "aten::index.Tensor": _index,
    # It has no meta kernel, and the real one checks the values that the forward pass saved.
    "aten::multilabel_margin_loss_backward": lambda _, x, *__: x.new_empty(x.shape, device="meta"),
}


def _as_on_cpu(op: Any, args: Arguments, kwargs: Keywords) -> Any:
    def empty_like(device: str) -> Callable[[Tensor], Tensor]:
        return lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)

    with FakeTensorMode():
        args, kwargs = tree_map_only(Tensor, empty_like("cpu"), (args, kwargs))
        results = op(*args, **kwargs)
    return tree_map_only(Tensor, empty_like("meta"), results)


def _has_python_kernel(op: Any) -> bool:
    return op.has_kernel_for_dispatch_key(HOST_KERNEL) and op._schema.name not in _IN_CPP


def results_of(op: Any, args: Arguments, kwargs: Keywords) -> Any:
    if own := _OWN.get(op.name()):
        return own(*args, **kwargs)
    if op.name() in _CUDA_LIKE:
        return _as_on_cpu(op, args, kwargs)
    if _has_python_kernel(op):
        # Our kernel makes the hardware's checks first, and most of them need no values.
        try:
            with _OnMeta():
                return op._op_dk(HOST_KERNEL, *args, **kwargs)
        except Exception as error:
            if gate.is_refusal(error) or interrupts.is_interrupt(error, error.__traceback__):
                raise
            # The error is in a cycle with its frames. On Python 3.12 these keep the program's
            # frames and tensors alive, even through the generator that calls this function.
            error.__traceback__ = None
    return op(*args, **kwargs)
