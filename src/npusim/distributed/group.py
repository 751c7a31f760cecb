"""ProcessGroupHCCL's collectives: each checks its arguments as torch_npu does, and issues steps.

Source: Ascend/pytorch:torch_npu/csrc/distributed/ProcessGroupHCCL.cpp.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from npusim.api.npu import devices
from npusim.distributed import collectives, gather_is_emulated, rules
from npusim.distributed.collectives import Pieces
from npusim.distributed.communicator import Communicator
from npusim.distributed.operation import Step, Work
from npusim.hardware.errors import Code, not_simulated

Tensors = Sequence[Tensor]
Sizes = Sequence[int] | None
Transfer = tuple[str, Tensor, int]


class Group(Communicator):
    def __init__(self, store: dist.Store, rank: int, size: int, options: Any) -> None:
        super().__init__(store, rank, size, options)
        self._batch: list[Transfer] | None = None
        self._issued_before_batch = 0
        self._last_transfer: dict[tuple[str, int], int] = {}

    def _to_all(self, tensor: Tensor) -> Pieces:
        return Pieces(dict.fromkeys(range(self.size), tensor))

    def _evenly(self, tensor: Tensor) -> Pieces:
        return Pieces(tensor, [tensor.numel() // self.size] * self.size)

    def _exchange(
        self, name: str, sends: Pieces, receives: Pieces, root: int | None = None
    ) -> Work:
        return self.issue(name, [collectives.exchange(self.link, name, sends, receives, root)])

    def broadcast(self, tensors: Tensors, root: int) -> Work:
        tensor = rules.only(tensors)
        rules.rank("broadcast", root, self.size)
        return self.issue("broadcast", [collectives.broadcast(self.link, tensor, root)])

    def _reduce(self, function: str, tensor: Tensor, op: rules.Op, root: int | None = None) -> Step:
        how = rules.reduction(function, tensor, op, widens=True)
        return collectives.all_reduce(self.link, tensor, how, root)

    def all_reduce(self, tensors: Tensors, op: rules.Op) -> Work:
        return self.issue("all_reduce", [self._reduce("allreduce", rules.only(tensors), op)])

    def all_reduce_coalesced(self, tensors: Tensors, op: rules.Op) -> Work:
        rules.alike(tensors)
        steps = [self._reduce("allreduce_coalesced", tensor, op) for tensor in tensors]
        return self.issue("all_reduce", steps)

    def reduce(self, tensors: Tensors, op: rules.Op, root: int) -> Work:
        rules.rank("reduce", root, self.size)
        return self.issue("reduce", [self._reduce("reduce", rules.only(tensors), op, root)])

    def all_gather(self, outputs: Sequence[Tensors], inputs: Tensors) -> Work:
        parts = outputs[-1] if outputs else []
        rules.alike(parts)
        tensor = rules.only(inputs)
        rules.one_for_each_rank(parts, tensor, self.size, "scatter/gather")
        rules.gatherable(parts, tensor)
        return self._exchange("all_gather", self._to_all(tensor), Pieces(dict(enumerate(parts))))

    def _gather_into(self, output: Tensor, tensor: Tensor) -> Step:
        rules.check(
            output.dtype == tensor.dtype, "output tensor must have the same type as input tensor"
        )
        rules.check(
            output.numel() == tensor.numel() * self.size,
            "output tensor size must be equal to world_size times input tensor size",
        )
        sends, receives = self._to_all(tensor), self._evenly(output)
        return collectives.exchange(self.link, "all_gather", sends, receives)

    def all_gather_into_tensor(self, output: Tensor, tensor: Tensor) -> Work:
        step = self._gather_into(output, tensor)
        rules.buffer(tensor)
        rules.buffer(output)
        return self.issue("all_gather", [step])

    def all_gather_coalesced(self, outputs: Tensors, inputs: Tensors) -> Work:
        steps = [self._gather_into(*pair) for pair in zip(outputs, inputs, strict=True)]
        return self.issue("all_gather", steps)

    def all_gather_into_tensor_uneven(
        self, output: Tensor, input: Tensor, output_split_sizes: Sizes = None, opts: Any = None
    ) -> Work:
        receives = self._split(output, output_split_sizes, input)
        return self._exchange("all_gather", self._to_all(input), receives)

    def _split(self, whole: Tensor, sizes: Sizes, part: Tensor) -> Pieces:
        rules.buffer(whole)
        rules.buffer(part)
        rules.check(
            whole.dtype == part.dtype, "output tensor must have the same type as input tensor"
        )
        return Pieces(whole, rules.splits(sizes, whole, self.size))

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, root: int) -> Work:
        tensor, emulated = rules.only(inputs), gather_is_emulated.get()
        rules.rank("gather", root, self.size)
        native = rules.has_gather()
        parts = rules.root_parts("gather", outputs, tensor, root == self.rank, self.size, native)
        if not (native or emulated):
            rules.refuse_gather()
        if emulated and not native and root == self.rank:
            rules.warn_of_emulated_gather()
        receives = Pieces(dict(enumerate(parts)))
        return self._exchange("gather", Pieces({root: tensor}), receives, root)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], root: int) -> Work:
        tensor = rules.only(outputs)
        rules.rank("scatter", root, self.size)
        parts = rules.root_parts("scatter", inputs, tensor, root == self.rank, self.size)
        sends = Pieces(dict(enumerate(parts)))
        return self._exchange("scatter", sends, Pieces({root: tensor}), root)

    def _reduce_scatter(self, function: str, output: Tensor, sends: Pieces, op: rules.Op) -> Step:
        how = rules.reduction(function, sends.tensors[0], op)
        return collectives.reduce_scatter(self.link, sends, output, how)

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], op: rules.Op) -> Work:
        output, parts = rules.only(outputs), inputs[-1] if inputs else []
        rules.alike(parts)
        fits = len(parts) == self.size and parts[0].numel() == output.numel()
        if not fits and rules.joins_parts(parts):
            joined = torch.cat([part.flatten() for part in parts])[: output.numel() * self.size]
            padding = joined.new_zeros(output.numel() * self.size - len(joined))
            sends = self._evenly(torch.cat([joined, padding]))
        else:
            rules.one_for_each_rank(parts, output, self.size, "reduce_scatter")
            sends = Pieces(dict(enumerate(parts)))
        step = self._reduce_scatter("reduce_scatter", output, sends, op)
        return self.issue("reduce_scatter", [step])

    def _scatter_from(self, function: str, output: Tensor, tensor: Tensor, op: rules.Op) -> Step:
        message = "input tensor must be the same type as the output tensor."
        rules.check(output.dtype == tensor.dtype, message, Code.TYPE)
        rules.check(
            tensor.numel() == output.numel() * self.size,
            "input tensor must be the same size as output size times world size",
        )
        return self._reduce_scatter(function, output, self._evenly(tensor), op)

    def reduce_scatter_tensor(self, output: Tensor, tensor: Tensor, op: rules.Op) -> Work:
        rules.buffer(tensor)
        step = self._scatter_from("_reduce_scatter_base", output, tensor, op)
        return self.issue("reduce_scatter", [step])

    def reduce_scatter_coalesced(self, outputs: Tensors, inputs: Tensors, op: rules.Op) -> Work:
        rules.alike(outputs)
        rules.alike(inputs)
        pairs = zip(outputs, inputs, strict=True)
        steps = [self._scatter_from("reduce_scatter_tensor_coalesced", *p, op) for p in pairs]
        return self.issue("reduce_scatter", steps)

    def reduce_scatter_tensor_uneven(
        self, output: Tensor, input: Tensor, input_split_sizes: Sizes = None, opts: Any = None
    ) -> Work:
        sends = self._split(input, input_split_sizes, output)
        op = rules.unpack((opts or dist.ReduceScatterOptions()).reduceOp)
        step = self._reduce_scatter("_reduce_scatter_base_uneven", output, sends, op)
        return self.issue("reduce_scatter", [step])

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_sizes: Sizes, input_sizes: Sizes
    ) -> Work:
        rules.buffer(output)
        rules.buffer(tensor)
        if output_sizes or input_sizes:
            sends = Pieces(tensor, rules.splits(input_sizes, tensor, self.size))
        else:
            alike = (output.numel(), output.dtype) == (tensor.numel(), tensor.dtype)
            rules.check(alike, "Tensors are not equal in size or data type")
            message = "Scalar tensors (0-dim tensors) are not supported in alltoall."
            rules.check(output.dim() and tensor.dim(), message, Code.NOT_SUPPORT)
            sends = self._evenly(tensor)
        receives = Pieces(output, rules.splits(output_sizes, output, self.size))
        return self._exchange("all_to_all", sends, receives)

    def all_to_all(self, outputs: Tensors, inputs: Tensors) -> Work:
        message = "the size of output_tensors and worldsize must equal"
        rules.check(len(outputs) == self.size, message)
        message = "the size of input_tensors and output_tensors must equal"
        rules.check(len(inputs) == self.size, message)
        for tensor in (*outputs, *inputs):
            rules.buffer(tensor)
            rules.check(tensor.device == outputs[0].device, "tensors must be on the same device")
        sends, receives = Pieces(dict(enumerate(inputs))), Pieces(dict(enumerate(outputs)))
        return self._exchange("all_to_all", sends, receives)

    def barrier(self, asked_devices: Sequence[int]) -> Work:
        choices = (self.last_device, *asked_devices, devices.current_device())
        device = next(choice for choice in choices if choice is not None)
        operation = self.issue("barrier", [collectives.barrier()], self.stream(device))
        operation.is_barrier = True
        return operation

    def transfer(self, way: str, tensors: Tensors, peer: int) -> Work | None:
        """A "send" or a "recv". HCCL has no tags: transfers match in the order of their issue."""
        batch, self._batch = self._batch, None  # torch leaves a batch open when a call is refused.
        tensor = rules.only(tensors)
        rules.movable(tensor)
        rules.rank(way, peer, self.size)
        if batch is not None:
            self._batch = [*batch, (way, tensor, peer)]
            return None
        if peer == self.rank:
            not_simulated(f"a {way} whose peer is the rank itself, outside batch_isend_irecv,")
        # The hardware has one stream for both ways. With two, a send can pass a pending receive,
        # unless they share their buffer.
        stream = self.stream(tensor.get_device(), (way, peer))
        opposite = ("recv" if way == "send" else "send", peer)
        if tensor.numel() and self._last_transfer.get(opposite) == tensor.data_ptr():
            stream.wait_stream(self.stream(tensor.get_device(), opposite))
        self._last_transfer[way, peer] = tensor.data_ptr()
        return self.issue(way, [collectives.transfer(self.link, way, tensor, peer)], stream, peer)

    def receive_from_any(self) -> None:
        rules.refuse_any_source()

    def start_batch(self) -> None:
        self._batch, self._issued_before_batch = [], self.issued()

    def end_batch(self) -> Work | None:
        batch, self._batch = self._batch or [], None
        if batch:
            return self._issue_batch(batch)
        device = self.last_device
        if device is None or self.issued() == self._issued_before_batch:
            return None
        return self.issue("coalesced", [], self.stream(device))

    def batch_isend_irecv(
        self, op_type: Sequence[str], tensors: Tensors, remote_rank_list: Sequence[int]
    ) -> Work:
        self.start_batch()
        for kind, tensor, peer in zip(op_type, tensors, remote_rank_list, strict=True):
            self.transfer("recv" if kind == "irecv" else "send", [tensor], peer)
        batch, self._batch = self._batch or [], None
        return self._issue_batch(batch)

    def _issue_batch(self, batch: Sequence[Transfer]) -> Work:
        steps = [collectives.transfer(self.link, *each) for each in batch if each[2] != self.rank]
        sent, received = (
            [tensor for way, tensor, peer in batch if (way, peer) == (wanted, self.rank)]
            for wanted in ("send", "recv")
        )
        if [t.nbytes for t in sent] != [t.nbytes for t in received]:
            not_simulated("a batch in which a rank's transfers to itself do not pair up")
        for pair in zip(sent, received, strict=True):
            steps.append(collectives.transfer_to_self(self.link, *pair))
        return self.issue("batch_isend_irecv", steps)
