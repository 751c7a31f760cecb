"""Deadlocks: ranks that wait for each other in calls that can never meet.

Such calls are on different channels or groups, so no header shows the disagreement. Instead a host
that is kept waiting posts its unanswered calls in the job's store, and reads its partners' posts.
"""

import itertools
import json
import queue
import sys
import threading
import time
from concurrent.futures import thread as thread_pools
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from npusim import events
from npusim.api.npu import streams
from npusim.check.findings import Finding
from npusim.distributed import agreement
from npusim.distributed.agreement import Statement
from npusim.distributed.transport import ChannelKey, Transport, Worker

TICK_SECONDS = 0.25
_STALLED_SECONDS = 1.0
_FRESH_SECONDS = 3.0
_CONFIRM_SECONDS = 3.0
# Their threads never communicate.
_BYSTANDERS = (
    *("npusim.", "tqdm", "multiprocessing", "tensorboard", "wandb"),
    *("torch.utils.data", "torch._inductor"),
)


class Wait:
    """A call that waits for its partners, as long as the `with` block lasts."""

    answered = False
    suspicion: tuple[float, Finding] | None = None
    """When the call was last seen in a circle of stalled ranks, and that circle."""

    def __init__(self, link: Transport, key: ChannelKey, statement: Statement) -> None:
        self.link, self.statement, self.since = link, statement, time.monotonic()
        self._key, self._number = key, next(_numbers)

    def __enter__(self) -> "Wait":
        _waits[self._number] = self
        return self

    def __exit__(self, *_: object) -> None:
        del _waits[self._number]

    @property
    def partners(self) -> list[int]:
        return [self.link.members[peer] for peer in self.link.partners(self._key)]

    def deadlock(self) -> Finding | None:
        """Once the call has failed: the deadlock that it was part of, if any."""
        if self.answered or self.suspicion is None:
            return None
        seen, finding = self.suspicion
        return finding if time.monotonic() - seen < _FRESH_SECONDS else None


@dataclass
class _Post:
    content: dict[str, Any]
    changed: float = float("-inf")
    """When it was last seen to be renewed. One that is not may be left over from long ago."""


_waits: dict[int, Wait] = {}
_numbers = itertools.count()
_posts: dict[int, _Post] = {}
_lock = threading.Lock()


class _Last:
    tick = 0.0
    calls: list[Any] | None = None
    """The calls of the deadlock that is being confirmed."""
    calls_since = 0.0
    broken_store: object = None


def _runs_the_program(thread: threading.Thread) -> bool:
    if isinstance(thread, Worker | threading._DummyThread):
        return False
    frame = sys._current_frames().get(thread.ident or 0)
    if frame is not None and frame.f_code is thread_pools._worker.__code__:  # It has no task.
        return False
    code = getattr(thread, "_target", None) or type(thread)
    return not str(getattr(code, "__module__", "")).startswith(_BYSTANDERS)


def _alone() -> bool:
    """Whether no other thread of the program could still make the missing call."""
    return sum(map(_runs_the_program, threading.enumerate())) == 1


def _circle(store: dist.Store, rank: int, mine: dict[str, Any]) -> list[dict[str, Any]] | None:
    """The posts of all ranks that this one depends on, if all of them are stalled."""
    posts, wanted, now = {rank: mine}, list(mine["partners"]), time.monotonic()
    all_fresh = True
    while wanted:
        if (other := wanted.pop()) in posts:
            continue
        if not store.check([f"npusim/stalled/{other}"]):
            return None
        content = posts[other] = json.loads(store.get(f"npusim/stalled/{other}"))
        post = _posts.setdefault(other, _Post(content))
        if content != post.content:
            post.content, post.changed = content, now
        all_fresh &= now - post.changed < _FRESH_SECONDS
        wanted += content["partners"]
    return [posts[other] for other in sorted(posts)] if all_fresh else None


def _look(store: dist.Store, waits: dict[int, Wait], blocked: bool) -> None:
    rank, now = dist.get_rank(), time.monotonic()
    mine = {
        "time": now,
        "blocked": blocked and _alone(),
        "partners": sorted({other for wait in waits.values() for other in wait.partners}),
        "calls": [[n, agreement.encode(wait.statement).decode()] for n, wait in waits.items()],
    }
    store.set(f"npusim/stalled/{rank}", json.dumps(mine))
    circle = _circle(store, rank, mine)
    if circle is None:
        _Last.calls = None
        return
    calls = [call for post in circle for call in post["calls"]]
    finding = Finding(
        agreement.TAG,
        "The ranks wait for each other in calls that do not match. The hardware would hang.",
        tuple(agreement.access(agreement.decode(text.encode())) for _, text in calls),
        "make the ranks issue the same calls on the same groups in one order, and pair each "
        "send with a recv. Two ranks that exchange tensors can use batch_isend_irecv.",
    )
    for wait in waits.values():
        wait.suspicion = now, finding
    if calls != _Last.calls or not all(post["blocked"] for post in circle):
        _Last.calls, _Last.calls_since = calls, now
    elif now - _Last.calls_since > _CONFIRM_SECONDS:
        for wait in waits.values():
            wait.link.fail(f"the ranks were in a deadlock\n  {agreement.access(wait.statement)}")


def tick(blocked: bool = True) -> None:
    """Called while the host waits. `blocked`: it will not carry on until the wait is over."""
    waits, now = _waits.copy(), time.monotonic()
    stalled = [not w.answered and now - w.since > _STALLED_SECONDS for w in waits.values()]
    in_job = dist.is_initialized() and all(wait.link.in_job for wait in waits.values())
    if not (stalled and all(stalled) and in_job):
        return
    if now - _Last.tick < TICK_SECONDS or isinstance(threading.current_thread(), Worker):
        return
    store = dist.distributed_c10d._get_default_store()
    if store is not _Last.broken_store and _lock.acquire(blocking=False):
        try:
            _Last.tick = now
            _look(store, waits, blocked)
        except RuntimeError:  # The store's host has gone, which the connections will show.
            _Last.broken_store = store
        finally:
            _lock.release()


class Latch:
    """A threading.Event that is set for good. It takes a small part of the time of one."""

    def __init__(self) -> None:
        self._is_set = False
        self._tokens: queue.SimpleQueue[None] = queue.SimpleQueue()

    def set(self) -> None:
        if not self._is_set:
            self._is_set = True
            self._tokens.put(None)

    def wait(self, seconds: float | None) -> None:
        """Looks for a deadlock meanwhile."""
        deadline = float("inf") if seconds is None else time.monotonic() + seconds
        while not self._is_set and (left := deadline - time.monotonic()) > 0:
            try:  # The token goes back, to wake the next thread that waits.
                self._tokens.put(self._tokens.get(timeout=min(left, TICK_SECONDS)))
            except queue.Empty:
                tick(blocked=seconds is None)


events.subscribe(streams.HostBlocked, lambda _: tick())
