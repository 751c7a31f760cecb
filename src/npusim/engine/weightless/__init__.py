"""Weightless runs: large floating-point tensors have their blocks, but hold no values.

The core decides which calls to skip (csrc/dispatch/weightless.cpp). For each new kind of call it
asks this package for an *outline*: the shapes of the results, and harmless values for small ones.
"""

import functools
import gc
import importlib
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from npusim import config, events
from npusim._core import core
from npusim.engine import sites
from npusim.engine.weightless import shapes, values
from npusim.hardware import gate

HOLLOW_FROM = 1 << 16
"""A floating-point tensor of so many elements is hollow."""

computed_anyway: Counter[str] = Counter()
"""The operators that had a hollow operand but had to run, because their shapes were not known."""

_library = torch.library.Library("_", "IMPL")
_thread = threading.local()


@functools.cache
def _import_dynamo() -> None:
    """Some meta kernels import it, which fails in a kernel, where `__torch_function__` is off."""
    with torch._C._EnableTorchFunction():  # type: ignore[attr-defined]
        importlib.import_module("torch._dynamo")
    gc.collect()  # The import leaves frames in a cycle, and they lead to the program's tensors.


def _outlining(op: Any, args: Any, kwargs: Any) -> Iterator[Any]:
    """A generator, because its frame forgets its caller when it yields.

    A meta kernel's error can be left in a cycle. Through the frames above it, that would keep the
    program's tensors allocated until the collector runs, and so change the peak.
    """
    _import_dynamo()
    _thread.met_rule = False
    dummies = shapes.to_meta((args, kwargs)) if op.name() in values.ROUTERS else (args, kwargs)
    yield values.make_up(op, shapes.results_of(op, *dummies), args, kwargs)


def _outline(op: Any, *args: Any, **kwargs: Any) -> Any:
    return next(_outlining(op, args, kwargs))


def _note_rule(_: object) -> None:
    """Each call that meets a rule must be counted at its own line, so it cannot be reused."""
    _thread.met_rule = True


def is_large(dtype: torch.dtype, numel: int) -> bool:
    """Whether the setting makes a new tensor hollow, as in csrc/memory/contents.cpp."""
    weights = dtype.is_floating_point or dtype.is_complex or dtype == torch.int8
    return config.current().weightless and numel >= HOLLOW_FROM * (1 if weights else 1024)


def reads() -> dict[sites.Place | None, int]:
    """How often each line has read values that are not real."""
    counts: Counter[sites.Place | None] = Counter()
    for site, count in core.hollow_reads().items():
        counts[sites.place_of(site)] += count
    return dict(counts)


@functools.cache
def _connect() -> None:
    _library.fallback(_outline, "PrivateUse3")
    events.subscribe(gate.Advice, _note_rule)
    events.subscribe(gate.Refusal, _note_rule)
    core.on("outline_is_reusable", lambda: not _thread.met_rule)
    core.on("computed_without_values", lambda op: computed_anyway.update([op]))
    values.describe()


def install(hollow_from: int = HOLLOW_FROM) -> None:
    _connect()
    core.set_weightless(hollow_from)
