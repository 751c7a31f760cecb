"""Making process groups without the other ranks: no store is served, and nothing connects."""

import functools
import importlib
import multiprocessing
from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed as dist

from npusim.distributed import backend
from npusim.fit.job import Job
from npusim.fit.ranks.group import HostGroup, LoneGroup, OnHost


def _patch_rendezvous(job: Job) -> None:
    store = dist.HashStore()

    def meet(_: str, rank: int, size: int | None, **__: Any) -> Iterator[tuple[Any, int, Any]]:
        yield store, job.rank if rank < 0 else rank, job.ranks if size in (None, -1) else size

    vars(importlib.import_module("torch.distributed.rendezvous"))["_rendezvous_helper"] = meet


def _check_place(job: Job, size: int, rank: int) -> None:
    if size == job.ranks and rank != job.rank and multiprocessing.parent_process() is not None:
        raise SystemExit(0)  # The program starts its ranks by itself, and this is not the one.
    if (size, rank) != (job.ranks, job.rank):
        raise ValueError(
            f"npusim: the program joins as rank {rank} of {size}, but `npusim fit` runs rank "
            f"{job.rank} of {job.ranks}. Change --ranks or --rank, or let the program take both "
            "numbers from the variables RANK and WORLD_SIZE."
        )


def _patch_groups(job: Job) -> None:
    c10d: Any = dist.distributed_c10d
    original = c10d._new_process_group_helper
    newest = backend.Options()

    class GlooType(type):
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(getattr(instance, "_group", None), HostGroup)

    class Gloo(metaclass=GlooType):
        def __new__(cls, store: dist.Store, rank: int, size: int, *_: Any, **__: Any) -> Any:
            group = HostGroup(store, rank, size, newest)
            return backend.backend_of(group, OnHost(group))

    @functools.wraps(original)
    def new_group(
        size: int, rank: int, members: Sequence[int], kind: Any, store: Any, name: str, **more: Any
    ) -> Any:
        nonlocal newest
        if not members:
            _check_place(job, size, rank)
        # torch does not tell gloo's constructor which group it is for.
        newest = backend.Options()
        newest.global_ranks_in_group, newest.group_id = list(members), f"host-{name}"
        return original(size, rank, members, kind, store, name, **more)

    def nothing(*_: Any, **__: Any) -> None:
        """These barriers go past the backend."""

    c10d._new_process_group_helper, c10d.ProcessGroupGloo = new_group, Gloo
    c10d._store_based_barrier = c10d.monitored_barrier = vars(dist)["monitored_barrier"] = nothing
    backend.ProcessGroupHCCL._group_class = LoneGroup


def install(job: Job) -> None:
    _patch_rendezvous(job)
    _patch_groups(job)
