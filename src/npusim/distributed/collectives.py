"""What each collective does with its bytes, as steps for an Operation."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from npusim.distributed import rules
from npusim.distributed.agreement import Request
from npusim.distributed.operation import Arrivals, Shortcut, Step
from npusim.distributed.rules import Reduction
from npusim.distributed.transport import SMALL_BYTES, Link
from npusim.hardware.errors import Code

Parts = Mapping[int, Tensor]
_COMBINE: dict[str, Callable[..., Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
# Neither gloo nor torch reduces the types on the left.
_REDUCED_AS = {
    torch.bool: torch.int32,
    torch.uint8: torch.int32,
    torch.int16: torch.int32,
    torch.uint16: torch.int64,
    torch.uint32: torch.int64,
    torch.uint64: torch.int64,
    torch.float8_e4m3fn: torch.float32,
    torch.float8_e5m2: torch.float32,
}


def _show(dtype: torch.dtype, shape: torch.Size) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"


def describe(tensor: Tensor) -> str:
    return _show(tensor.dtype, tensor.shape)


def _terms(operation: str, dtype: torch.dtype, **others: Any) -> dict[str, Any]:
    moved = torch.uint8 if dtype == torch.bool else dtype
    return {"operation": operation, "dtype": str(moved), **others}


@contextlib.contextmanager
def _contiguous(outputs: list[Tensor]) -> Iterator[list[Tensor]]:
    landing = [tensor.contiguous() for tensor in outputs]
    yield landing
    for target, arrived in zip(outputs, landing, strict=True):
        if arrived is not target:
            target.copy_(arrived)


def _operand(tensor: Tensor, how: Reduction) -> Tensor:
    """The tensor in a form that can be reduced: itself, where possible."""
    operand = tensor.to(_REDUCED_AS.get(tensor.dtype, tensor.dtype)).contiguous()
    if tensor.dtype == torch.uint64 and how.op in ("MIN", "MAX"):
        return operand ^ -(1 << 63)
    return operand if how.factor is None else operand * how.factor


def _store(target: Tensor, total: Tensor, how: Reduction, size: int) -> None:
    if how.op == "AVG":
        total.div_(size, rounding_mode=None if total.is_floating_point() else "trunc")
    if target.dtype == torch.uint64 and how.op in ("MIN", "MAX"):
        total = total ^ -(1 << 63)
    if total is not target:
        target.copy_(total.view(target.shape))


def _combine(operands: Iterable[Tensor], how: Reduction) -> Tensor:
    """The first operand gets the result."""
    total, *others = operands
    for other in others:
        _COMBINE[how.op](total, other, out=total)
    return total


def _reduce_in_header(given: torch.dtype, count: int, how: Reduction, size: int) -> Shortcut | None:
    dtype = _REDUCED_AS.get(given, given)
    if not 0 < count * dtype.itemsize <= SMALL_BYTES:
        return None

    def pack(inputs: list[Tensor]) -> bytes:
        operand = inputs[0]
        if dtype != given or how.factor is not None or operand.is_conj() or operand.is_neg():
            operand = _operand(operand, how).to(dtype).resolve_conj().resolve_neg()
        operand = operand.contiguous()
        return ctypes.string_at(operand.data_ptr(), operand.nbytes)

    def finish(outputs: list[Tensor], arrivals: Arrivals) -> None:
        if outputs:
            operands = [torch.frombuffer(arrivals[rank], dtype=dtype) for rank in range(size)]
            _store(outputs[0], _combine(operands, how), how, size)

    return Shortcut(pack, finish)


@functools.lru_cache(256)
def _reduction(
    dtype: torch.dtype, shape: torch.Size, how: Reduction, root: int | None, size: int
) -> tuple[Request, Shortcut | None]:
    name = "all_reduce" if root is None else "reduce"
    text = f"{name}({_show(dtype, shape)}, {how.op}{'' if root is None else f', root {root}'})"
    terms = _terms(name, dtype, size=shape.numel(), reduction=how.op, root=root)
    return Request(text, terms), _reduce_in_header(dtype, shape.numel(), how, size)


def all_reduce(link: Link, tensor: Tensor, how: Reduction, root: int | None = None) -> Step:
    """With a `root`, only that rank gets the result."""

    def run(inputs: list[Tensor], outputs: list[Tensor]) -> None:
        source = (outputs or inputs)[0]
        total = _operand(source, how)
        total = total.clone() if total is source and not outputs else total
        link.all_reduce(total, "SUM" if how.op == "AVG" else how.op)
        if outputs:
            _store(source, total, how, link.size)

    request, shortcut = _reduction(tensor.dtype, tensor.shape, how, root, link.size)
    outputs = [tensor] if root in (None, link.rank) else []
    return Step(request, run, [tensor], outputs, results=[tensor], shortcut=shortcut)


def barrier() -> Step:
    return Step(Request("barrier()", {"operation": "barrier"}), lambda inputs, outputs: None)


class Pieces:
    """A tensor for each of some ranks: given one by one, or as runs of one tensor's elements."""

    def __init__(self, tensors: Parts | Tensor, counts: Sequence[int] | None = None) -> None:
        self._counts = counts
        if isinstance(tensors, Tensor):
            assert counts is not None
            self.tensors, self.counts = [tensors], dict(enumerate(counts))
            even = len(set(counts)) == 1
            self.text = describe(tensors) + ("" if even else f" split {list(counts)}")
        else:
            self.tensors = list(tensors.values())
            if all(tensor is self.tensors[0] for tensor in self.tensors):
                del self.tensors[1:]
            self.counts = {rank: tensor.numel() for rank, tensor in tensors.items()}
            self.text = ", ".join(map(describe, self.tensors))
            self.text = f"[{self.text}]" if len(self.tensors) > 1 else self.text

    def cutter(self) -> Callable[[list[Tensor]], Parts]:
        """A function from the tensors' host views to the piece for each rank."""
        counts, ranks = self._counts, list(self.counts)

        def cut(views: list[Tensor]) -> Parts:
            if counts is not None:
                return dict(enumerate(views[0].reshape(-1).split(list(counts))))
            return {rank: views[index % len(views)] for index, rank in enumerate(ranks)}

        return cut


def _request(
    link: Link, name: str, sends: Pieces, receives: Pieces, note: str = "", **terms: Any
) -> Request:
    tensors = sends.tensors + receives.tensors
    for tensor in tensors:
        rules.on_device(tensor)
        same = tensor.dtype == tensors[0].dtype
        rules.check(same, "Tensors must have identical type", Code.TYPE)
    rules.movable(tensors[0])
    shown = " -> ".join(dict.fromkeys(filter(None, (sends.text, receives.text))))
    return Request(
        f"{name}({shown}{note})",
        _terms(name, tensors[0].dtype, **terms),
        [sends.counts.get(rank, 0) for rank in range(link.size)],
        [receives.counts.get(rank, 0) for rank in range(link.size)],
    )


def exchange(
    link: Link, name: str, sends: Pieces, receives: Pieces, root: int | None = None
) -> Step:
    """Any collective that only moves data."""
    cut_sends, cut_receives = sends.cutter(), receives.cutter()

    def run(inputs: list[Tensor], outputs: list[Tensor]) -> None:
        with _contiguous(outputs) as landing:
            link.move(cut_sends(inputs), cut_receives(landing))

    note = "" if root is None else f", root {root}"
    request = _request(link, name, sends, receives, note, root=root)
    return Step(request, run, sends.tensors, receives.tensors)


def broadcast(link: Link, tensor: Tensor, root: int) -> Step:
    mine, theirs = Pieces(dict.fromkeys(range(link.size), tensor)), Pieces({root: tensor})
    if link.rank != root:
        return exchange(link, "broadcast", Pieces({}), theirs, root)

    def run(inputs: list[Tensor], outputs: list[Tensor]) -> None:
        link.move(dict.fromkeys(link.peers, inputs[0]), {})

    request = _request(link, "broadcast", mine, theirs, f", root {root}", root=root)
    return Step(request, run, [tensor], results=[tensor])


def reduce_parts(link: Link, parts: Parts, how: Reduction) -> Tensor:
    """Sends each rank its part, and combines those that this rank gets, in the ranks' order."""
    arrived = {rank: torch.empty_like(parts[link.rank]) for rank in range(link.size)}
    link.move(parts, arrived)
    return _combine(arrived.values(), how)


def reduce_scatter(link: Link, sends: Pieces, output: Tensor, how: Reduction) -> Step:
    cut = sends.cutter()

    def run(inputs: list[Tensor], outputs: list[Tensor]) -> None:
        parts = {rank: _operand(part, how) for rank, part in cut(inputs).items()}
        _store(outputs[0], reduce_parts(link, parts, how), how, link.size)

    receives = Pieces(dict.fromkeys(range(link.size), output))
    request = _request(link, "reduce_scatter", sends, receives, f", {how.op}", reduction=how.op)
    return Step(request, run, sends.tensors, [output])


def transfer(link: Link, way: str, tensor: Tensor, peer: int) -> Step:
    """A "send" or a "recv"."""

    def run(inputs: list[Tensor], outputs: list[Tensor]) -> None:
        with _contiguous(outputs) as landing:
            sides = ({peer: inputs[0]}, {}) if inputs else ({}, {peer: landing[0]})
            link.move(*sides, (way, peer))

    text = f"{way}({describe(tensor)}, {'to' if way == 'send' else 'from'} {peer})"
    request = Request(text, _terms("transfer", tensor.dtype, size=tensor.numel()))
    inputs, outputs = ([tensor], []) if way == "send" else ([], [tensor])
    return Step(request, run, inputs, outputs, (way, peer), results=[tensor])


def transfer_to_self(link: Link, source: Tensor, target: Tensor) -> Step:
    def run(inputs: list[Tensor], outputs: list[Tensor]) -> None:
        with _contiguous(outputs) as landing:
            link.move({link.rank: inputs[0]}, {link.rank: landing[0]})

    return Step(Request("send to self", {}), run, [source], [target], ("send", link.rank))
