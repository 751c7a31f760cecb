"""A group's gloo connections, and the threads that use them. All tensors here are on the host."""

import abc
import contextlib
import math
import multiprocessing.util
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

ChannelKey = tuple[str, int]
COLLECTIVES: ChannelKey = ("collectives", -1)
FUSED: ChannelKey = ("fused operators", -1)
"""The other channels are ("send", peer) and ("recv", peer)."""

SMALL_BYTES = 512
"""An operand of up to this size can travel with the header, which saves a round trip."""

_TAGS = {COLLECTIVES: 0, FUSED: 3}
_UNUSED_TAG = 4
_STALL_SECONDS = 1.0
_EXIT_SECONDS = 30.0
_open: list["Transport"] = []


def machine() -> str:
    """Equal for processes that share a loopback interface."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return f"{boot.read().strip()}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return os.uname().nodename


def _connect(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    # torchrun's store outlives a group, and its successor gets the same prefix.
    store = dist.PrefixStore(f"npusim/{store.add(f'npusim/joined/{rank}', 1)}", store)
    store.set(f"machine/{rank}", machine())
    keys = [f"machine/{other}" for other in range(size)]
    store.wait(keys, timeout)
    gloo: Any = dist.ProcessGroupGloo
    if len({store.get(key) for key in keys}) > 1 or os.environ.get("GLOO_SOCKET_IFNAME"):
        return gloo(store, rank, size, timeout)
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname="127.0.0.1")]
    options._threads, options._timeout = 1, timeout
    return gloo(store, rank, size, options)


def as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def _overlap(a: Tensor, b: Tensor) -> bool:
    return a.data_ptr() < b.data_ptr() + b.nbytes and b.data_ptr() < a.data_ptr() + a.nbytes


class Worker(threading.Thread):
    """A thread of npusim's own, which runs none of the program."""


class Channel:
    """Runs jobs one after another, on a thread of its own."""

    def __init__(self, key: ChannelKey) -> None:
        self.expected: set[object] = set()
        """The operations that have been issued, but that their streams have not reached."""
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.busy: list[None] = []
        """One item for each job that has not ended."""
        self._thread = Worker(target=self._serve, name=f"hccl {key[0]}", daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[], None]) -> None:
        self.busy.append(None)
        self._jobs.put(job)

    def close(self) -> None:
        self._jobs.put(None)
        if self._thread is not threading.current_thread():
            self._thread.join(10 * _STALL_SECONDS)

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()
            del job
            self.busy.pop()


class _Envelope(NamedTuple):
    """Room for a small operand and the header after it, and the same bytes as gloo takes them."""

    room: bytearray
    tensor: Tensor

    @staticmethod
    def of(size: int) -> "_Envelope":
        room = bytearray(size)
        return _Envelope(room, torch.frombuffer(room, dtype=torch.uint8))


class Link(abc.ABC):
    """How a group's bytes get to its other ranks."""

    def __init__(self, rank: int, members: Sequence[int], timeout: timedelta) -> None:
        """`members`: the number in the whole job of each of the group's ranks."""
        size = len(members)
        self.rank, self.size, self.members, self.timeout = rank, size, members, timeout
        self.extra_time = timedelta()
        """Added to the timeout until the next call has completed."""
        self.peers = [peer for peer in range(size) if peer != rank]
        self.in_job = False
        """Whether `members` are ranks of the default group. A hand-made group may join two jobs."""
        self.failure: str | None = None
        """Why the connections can no longer be used."""
        self.on_failed_call: Callable[[], None] = lambda: None

    @abc.abstractmethod
    def move(
        self,
        sends: Mapping[int, Tensor],
        receives: Mapping[int, Tensor],
        key: ChannelKey = COLLECTIVES,
    ) -> None:
        """Sends tensors, and receives into contiguous ones, by rank. That includes this rank."""

    @abc.abstractmethod
    def all_reduce(self, tensor: Tensor, op: str) -> None: ...


class Transport(Link):
    def __init__(
        self, store: dist.Store, rank: int, members: Sequence[int], timeout: timedelta
    ) -> None:
        super().__init__(rank, members, timeout)
        self.header_size = 6144 + 48 * self.size + SMALL_BYTES
        self._gloo: Any = _connect(store, rank, self.size, timeout) if self.peers else None
        self._channels: dict[ChannelKey, Channel] = {}
        self._envelopes: dict[ChannelKey, tuple[_Envelope, dict[int, _Envelope]]] = {}
        self._farewells: dict[ChannelKey, list[Any]] = {}
        self._lock = threading.Lock()
        self._process = os.getpid()
        _open.append(self)
        if multiprocessing.parent_process() is not None:  # A forked child skips atexit.
            multiprocessing.util.Finalize(None, close_all, exitpriority=-50)

    def channel(self, key: ChannelKey) -> Channel:
        with self._lock:
            if key not in self._channels:
                self._channels[key] = Channel(key)
            return self._channels[key]

    def partners(self, key: ChannelKey) -> list[int]:
        return self.peers if key in _TAGS else [key[1]]

    def _post(
        self, key: ChannelKey, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]
    ) -> list[Any]:
        # The two directions between a pair of ranks must not take each other's messages.
        upward = (key[0] == "send") == (self.rank < key[1])
        tag = _TAGS.get(key, 1 + upward)
        works = [self._gloo.recv([t], peer, tag) for peer, t in receives.items() if t.numel()]
        return works + [self._gloo.send([t], peer, tag) for peer, t in sends.items() if t.numel()]

    def exchange(
        self, key: ChannelKey, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]
    ) -> None:
        """Sends and receives contiguous tensors, by peer, and returns when all have arrived."""
        for work in self._post(key, sends, receives):
            work.wait(self.timeout + self.extra_time)

    def move(
        self,
        sends: Mapping[int, Tensor],
        receives: Mapping[int, Tensor],
        key: ChannelKey = COLLECTIVES,
    ) -> None:
        sent = {rank: as_bytes(tensor) for rank, tensor in sends.items()}
        landing = {rank: as_bytes(tensor) for rank, tensor in receives.items()}
        if self.rank in sent and sent[self.rank].data_ptr() == landing[self.rank].data_ptr():
            del sent[self.rank], landing[self.rank]
        for rank, source in sent.items():
            if any(_overlap(source, target) for target in landing.values()):
                sent[rank] = source.clone()
        if self.rank in sent:
            landing.pop(self.rank).copy_(sent.pop(self.rank))
        self.exchange(key, sent, landing)

    def exchange_headers(
        self, key: ChannelKey, header: bytes, small: bytes
    ) -> tuple[dict[int, bytes], dict[int, bytearray]]:
        """The partners' headers, and their small operands. One who has left has an empty header."""
        if key not in self._envelopes:
            rooms = {peer: _Envelope.of(self.header_size) for peer in self.partners(key)}
            self._envelopes[key] = _Envelope.of(self.header_size), rooms
        mine, theirs = self._envelopes[key]
        message = small.ljust(SMALL_BYTES) + header + b"\0"
        memoryview(mine.room)[: len(message)] = message
        landing = {peer: envelope.tensor for peer, envelope in theirs.items()}
        self.exchange(key, dict.fromkeys(theirs, mine.tensor), landing)
        headers, operands = {}, {}
        for peer, (room, _) in theirs.items():
            headers[peer] = bytes(room[SMALL_BYTES : room.find(0, SMALL_BYTES)])
            operands[peer] = room[: len(small)]
        return headers, operands

    def all_reduce(self, tensor: Tensor, op: str) -> None:
        if self.peers and tensor.numel():
            options = dist.AllreduceOptions()
            options.reduceOp, options.timeout = getattr(dist.ReduceOp, op), self.timeout
            self._gloo.allreduce([tensor], options).wait()

    def fail(self, reason: str) -> None:
        """Drops the connections, which ends every wait on them, here and on the other ranks."""
        with self._lock:
            if self.failure is not None:
                return
            self.failure = reason
        # gloo has no abort, but it closes all its connections when a receive times out.
        for peer in self.peers:
            with contextlib.suppress(RuntimeError):
                self._gloo.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(
                    timedelta(milliseconds=1)
                )

    def _say_farewell(self) -> None:
        """Sends an empty header on each idle channel: nothing more will come, so do not wait."""
        for key in [*_TAGS, *((way, peer) for way in ("send", "recv") for peer in self.peers)]:
            channel = self._channels.get(key)
            if key not in self._farewells and not (channel and (channel.busy or channel.expected)):
                blanks = [
                    {
                        peer: torch.zeros(self.header_size, dtype=torch.uint8, device="cpu")
                        for peer in self.partners(key)
                    }
                    for _ in range(2)
                ]
                with contextlib.suppress(RuntimeError):
                    self._farewells[key] = self._post(key, *blanks)

    def _disconnect(self) -> None:
        self.fail("the process group has been destroyed")
        for channel in list(self._channels.values()):
            channel.close()
        self._channels.clear()
        self._farewells.clear()
        self._gloo = None


def _finish_work(transports: Sequence[Transport], seconds: float) -> None:
    started = active = time.monotonic()
    while True:
        channels = [c for transport in transports for c in list(transport._channels.values())]
        if not any(channel.busy or channel.expected for channel in channels):
            return
        now = time.monotonic()
        if any(c.busy for transport in _open for c in list(transport._channels.values())):
            active = now
        if now - active > _STALL_SECONDS:  # What is left waits for an event that never comes.
            return
        if now - started > seconds:
            print("npusim: leaving with communication in flight", file=sys.stderr, flush=True)
            return
        if now - started > _STALL_SECONDS:
            for transport in transports:
                transport._say_farewell()
        time.sleep(0.002)


def close(transports: Sequence[Transport], seconds: float = math.inf) -> None:
    """Leaves the groups. Work in flight gets `seconds` to finish, since others may need it."""
    transports = [t for t in transports if t in _open and t._process == os.getpid()]
    try:
        if seconds:
            _finish_work(transports, seconds)
    finally:
        for transport in transports:
            transport.fail("the process group has been destroyed")
        for transport in transports:
            transport._disconnect()
            _open.remove(transport)


def close_all() -> None:
    """At exit. After an uncaught exception the job has failed, and there is nothing to finish."""
    close(_open, 0 if hasattr(sys, "last_value") else _EXIT_SECONDS)
