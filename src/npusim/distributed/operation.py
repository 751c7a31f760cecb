"""Communication as work on a stream.

When the stream gets to an operation, it hands the steps to their channels' threads and parks
behind a gate, which the last step opens. So the host never has to wait for another rank.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from npusim import config
from npusim._core import core
from npusim.api.npu import streams, task_groups
from npusim.check.findings import FindingError, FindingWarning
from npusim.distributed import agreement, rules, stalls
from npusim.distributed.agreement import Request, Statement
from npusim.distributed.transport import COLLECTIVES, ChannelKey, Transport
from npusim.engine import weightless

# wait() holds the host this long for the other ranks, so that what follows runs, or fails, at the
# line that issued it. After that it queues behind the operation, as it would on the hardware.
_PATIENCE_SECONDS = 5.0
_T = TypeVar("_T")
_Event = torch._C.Event  # `transfer_to_npu` replaces torch.Event.


Arrivals = Mapping[int, bytearray]


class Shortcut(NamedTuple):
    """How a step whose operand is small enough to travel with its header does without `run`."""

    pack: Callable[[list[Tensor]], bytes]
    """From the inputs to the operand."""
    finish: Callable[[list[Tensor], Arrivals], None]
    """Called with the outputs, and every rank's operand."""


class Step(NamedTuple):
    request: Request
    run: Callable[[list[Tensor], list[Tensor]], None]
    """Called with host views of the inputs and of the outputs, once the ranks have agreed."""
    inputs: Sequence[Tensor] = ()
    outputs: Sequence[Tensor] = ()
    channel: ChannelKey = COLLECTIVES
    input_role: str = "moved"
    results: Sequence[Tensor] = ()
    """What the Work gives as its result, if not the outputs."""
    shortcut: Shortcut | None = None

    @property
    def hollow(self) -> bool:
        """Such a step moves no bytes. A small tensor moves even if its values are made up."""
        return config.current().weightless and any(
            weightless.is_large(each.dtype, each.numel()) for each in (*self.inputs, *self.outputs)
        )


class Work(Protocol):
    """What backend.cpp needs of an operation."""

    stream: torch.Stream
    outputs: list[Tensor]
    is_barrier: bool

    def wait(self) -> None: ...
    def is_completed(self) -> bool: ...
    def is_success(self) -> bool: ...
    def note_future(self) -> None: ...


def results_of(steps: Sequence[Step]) -> list[Tensor]:
    return [tensor for step in steps for tensor in step.results or step.outputs]


@functools.cache
def _stream(device: int, stream_id: int) -> torch.Stream:
    return streams.Stream(stream_id=stream_id, device_index=device)


def _current_beside(stream: torch.Stream) -> torch.Stream:
    """The current stream of the same device."""
    return _stream(stream.device_index, core.current_stream(stream.device_index))


def hand_over(stream: torch.Stream, steps: Sequence[Step]) -> tuple[list[Tensor], list[str]]:
    """Puts `stream` behind the current one. Returns the steps' tensors and their roles."""
    inputs: list[Tensor] = []
    outputs: list[Tensor] = []
    roles: list[str] = []
    for step in steps:
        inputs += step.inputs
        outputs += step.outputs
        roles += [step.input_role] * len(step.inputs)
    issuer = _current_beside(stream)
    if stream.stream_id != issuer.stream_id:
        task_groups.check_collective(issuer)
        torch.Stream.wait_stream(stream, issuer)
        for tensor in inputs + outputs:
            tensor.record_stream(stream)
    return inputs + outputs, roles + ["overwritten"] * len(outputs)


def deal(
    views: Sequence[Tensor], counts: Sequence[tuple[int, int]]
) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    """The views of `hand_over`'s tensors, as the inputs and the outputs of each step."""
    inputs, outputs = iter(views), iter(views[sum(reads for reads, _ in counts) :])
    for reads, writes in counts:
        yield [next(inputs) for _ in range(reads)], [next(outputs) for _ in range(writes)]


def blank(outputs: Sequence[Tensor]) -> None:
    """What a hollow step does: its small outputs must not keep the garbage that they hold."""
    for output in outputs:
        if not weightless.is_large(output.dtype, output.numel()):
            output.fill_(1)


def _raise(error: BaseException) -> None:
    raise error


def _fail_stream(stream: torch.Stream, error: BaseException) -> None:
    """Makes the stream's next synchronization raise the error."""
    if not core.is_capturing(stream):
        gate = core.Gate(releases_itself=True)
        gate.wait(stream)
        core.launch("hccl error", functools.partial(_raise, error), [], [], stream)
        gate.open()


def _blocking_wait() -> bool:
    return "1" in map(os.environ.get, ("TORCH_HCCL_BLOCKING_WAIT", "HCCL_BLOCKING_WAIT"))


def perform(
    link: Transport,
    key: ChannelKey,
    statement: Statement,
    body: Callable[[Arrivals | None], _T],
    small: bytes = b"",
) -> _T:
    """Runs `body` once the ranks agree. Any failure but a finding ends the group's connections.

    `body` gets the result of `agreement.reach`.
    """
    if link.failure is not None:
        rules.connection_lost(link.failure)
    try:
        with stalls.Wait(link, key, statement) as wait:
            if key[1] == link.rank:
                arrivals: Arrivals | None = None if statement.request.hollow else {}
            else:
                arrivals = agreement.reach(link, key, statement, small)
            wait.answered = True
            result = body(arrivals)
        link.extra_time *= 0
        return result
    except (FindingError, FindingWarning):
        raise
    except Exception as cause:
        link.on_failed_call()
        link.fail(f"a call did not complete: {cause}\n  {agreement.access(statement)}")
        if deadlock := wait.deadlock():
            raise agreement.fatal(deadlock) from None
    rules.connection_lost(str(link.failure))


class Operation:
    """Issues the steps on `stream`, after the work that is on the device's current stream."""

    def __init__(
        self,
        name: str,
        link: Transport,
        stream: torch.Stream,
        steps: Sequence[Step],
        on_success: Callable[[], None] | None,
    ) -> None:
        if link.failure is not None:
            rules.connection_lost(link.failure)
        self.stream = stream
        self.outputs = results_of(steps)
        self.is_barrier = False
        self._group: Sequence[stalls.Latch] = ()
        self._issuer = _current_beside(stream)
        self._end = _Event("npu")
        self._flight = _Flight(link, stream, steps, on_success)
        self._flight.launch(name, *hand_over(stream, steps))
        self._end.record(stream)

    def run_with(self, group: list[stalls.Latch]) -> None:
        """Joins a group of operations. Waiting for one of them gives the others time to end too."""
        if not self._flight.captured:
            self._group = group
            group.append(self._flight.done)

    def wait(self) -> None:
        for other in self._group:
            other.wait(_PATIENCE_SECONDS)
        flight, current = self._flight, _current_beside(self.stream)
        blocks = (self.is_barrier or _blocking_wait()) and not flight.captured
        if flight.captured:
            self._end.wait(current)
        else:
            behind = core.is_parked(current) and current != self.stream
            flight.await_outcome(None if blocks else 0 if behind else _PATIENCE_SECONDS)
            flight.follow(current, self._end)
        if blocks:
            self._end.synchronize()
            if self.is_barrier:
                core.synchronize(self.stream.device_index)

    def is_completed(self) -> bool:
        return self._flight.error is not None or self._end.query()

    def is_success(self) -> bool:
        return self._flight.error is None

    def note_future(self) -> None:
        """Who waits for a future is not known, so the issuing stream gets any error."""
        if not self._flight.captured:
            self._flight.follow(self._issuer, None)


class _Part(NamedTuple):
    """A step without its device tensors."""

    channel: ChannelKey
    statement: Statement
    run: Callable[[list[Tensor], list[Tensor]], None]
    shortcut: Shortcut | None

    @staticmethod
    def of(step: Step, link: Transport, device: int, site: int) -> "_Part":
        request = step.request._replace(hollow=True) if step.hollow else step.request
        statement = agreement.state(request, link, device, site)
        return _Part(step.channel, statement, step.run, step.shortcut)

    def perform(self, link: Transport, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        small = self.shortcut.pack(inputs) if self.shortcut else b""

        def body(arrivals: Arrivals | None) -> None:
            if arrivals is None:
                blank(outputs)
            elif self.shortcut:
                self.shortcut.finish(outputs, {**arrivals, link.rank: bytearray(small)})
            else:
                self.run(inputs, outputs)

        perform(link, self.channel, self.statement, body, small)


class _Flight:
    """The part of an operation that runs. A graph keeps it, so it holds no device tensor."""

    def __init__(
        self,
        link: Transport,
        stream: torch.Stream,
        steps: Sequence[Step],
        on_success: Callable[[], None] | None,
    ) -> None:
        site = core.current_site()
        self._on_success = on_success
        self.error: BaseException | None = None
        self.captured = False
        self._link, self._stream = link, stream
        self._parts = [_Part.of(step, link, stream.device_index, site) for step in steps]
        self._counts = [(len(step.inputs), len(step.outputs)) for step in steps]
        self._gate = core.Gate(releases_itself=True)
        self._lock = threading.Lock()
        self.done = stalls.Latch()
        self._remaining = 0
        self._landed = False
        self._watchers = 0
        self._followers: list[torch.Stream] = []
        self._left_on_stream = False

    def launch(self, name: str, tensors: list[Tensor], roles: list[str]) -> None:
        self.captured = core.is_capturing(self._stream)
        channels = [] if self.captured else [self._link.channel(p.channel) for p in self._parts]
        for channel in channels:
            channel.expected.add(self)
        try:
            core.launch(name, self._start, tensors, roles, self._stream, always=True)
        except BaseException:
            for channel in channels:
                channel.expected.discard(self)
            raise
        self._gate.wait(self._stream)
        if self.captured:
            core.launch(f"{name} outcome", self._raise_error, [], [], self._stream)

    def _start(self, *views: Tensor) -> None:
        self.error, self._remaining = None, len(self._parts)
        dealt = deal(views, self._counts)
        for part, (read, written) in zip(self._parts, dealt, strict=True):
            job = functools.partial(self._run, part, read, written)
            if self._link.failure is not None:
                job()
            else:
                channel = self._link.channel(part.channel)
                channel.submit(job)
                channel.expected.discard(self)
        if not self._parts:
            self._land()

    def _run(self, part: _Part, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        error = None
        try:
            with torch.inference_mode():  # The views may be of inference tensors.
                part.perform(self._link, inputs, outputs)
        except Exception as failure:
            error = failure
        with self._lock:
            self.error = self.error or error
            self._remaining -= 1
            last = not self._remaining
        if last:
            self._land()

    def _land(self) -> None:
        if self._on_success and self.error is None:
            self._on_success()
        with self._lock:
            self._landed = True
            told = [] if self.captured or self.error is None else list(self._followers)
            if self.error is not None and not (self.captured or told or self._watchers):
                told, self._left_on_stream = [self._stream], True
        for stream in told:
            assert self.error is not None
            _fail_stream(stream, self.error)
        try:
            self._gate.open()
        finally:
            self.done.set()

    def _raise_error(self) -> None:
        if self.error is not None:
            raise self.error

    def await_outcome(self, seconds: float | None) -> None:
        with self._lock:
            self._watchers += 1
        self.done.wait(seconds)

    def follow(self, stream: torch.Stream, end: Any) -> None:
        """Raises the operation's error: now if it is known, or else when the stream gets to it."""
        with self._lock:
            if not self._landed and stream not in self._followers:
                self._followers.append(stream)
            error = self.error if self._landed else None
        if end is not None:
            end.wait(stream)
        if error is None:
            return
        if self._left_on_stream:
            self.done.wait(_PATIENCE_SECONDS)
            with contextlib.suppress(type(error)):
                self._stream.query()
        raise error
