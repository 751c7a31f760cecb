"""Task groups: captured calls whose arguments can be replaced between replays.

Source: Ascend/pytorch:torch_npu/npu/graphs.py.
"""

import os

import torch

from npusim._core import core
from npusim.hardware import errors, gate
from npusim.hardware.registry import declare
from npusim.hardware.rule import Rule, Witness

UPDATE = declare(
    Rule(
        "graph-update",
        what=(
            "NPUGraph.update needs a graph that was captured with auto_dispatch_capture=True. It "
            "takes one dict for all the captured operators that can be updated, or one for each."
        ),
        sources=("Ascend/pytorch:torch_npu/npu/graphs.py",),
        remedy=(
            "Capture with auto_dispatch_capture=True, and give update() one dict, or one for each "
            "operator."
        ),
        witness=Witness.varying(
            "graph = torch.npu.NPUGraph()\n"
            "with torch.npu.graph(graph, auto_dispatch_capture=$):\n"
            "    x + 1\n"
            "graph.update([{}])",
            "False",
            "True",
            setup="x = torch.ones(2).npu()",
        ),
        final=True,
    )
)


_EVENT = declare(
    Rule(
        "task-group-event",
        what=(
            "A task group cannot hold the record of an event. With HCCL_OP_EXPANSION_MODE=AIV, a "
            "collective records one."
        ),
        sources=("vllm-project/vllm-ascend#13688",),
        remedy="Keep only the kernels whose arguments will be updated inside the task group.",
        witness=Witness.varying(
            "with torch.npu.graph(torch.npu.NPUGraph()):\n"
            "    stream = torch.npu.current_stream()\n"
            "    torch.npu.graph_task_group_begin(stream)\n"
            "    try:\n        $\n"
            "    finally:\n        torch.npu.graph_task_group_end(stream)",
            "stream.record_event()",
            "x + 1",
            setup="x = torch.ones(2).npu()",
        ),
        evidence="message",
    )
)
_grouping: set[tuple[int, int]] = set()


def check_event(stream: torch.Stream) -> None:
    """Call it before an event is recorded on the stream."""
    if _grouping and (stream.device_index, stream.stream_id) in _grouping:
        reason = "rtEventRecord execution failed, reason=task not supported"
        gate.refuse(_EVENT, errors.call_failed("aclrtRecordEvent", 507009, reason))


def forget(stream: torch.Stream) -> None:
    """The stream's group has ended. An error can end it together with the capture."""
    _grouping.discard((stream.device_index, stream.stream_id))


def check_collective(stream: torch.Stream) -> None:
    """A collective's events are known to fail only in the AIV mode."""
    if _grouping and os.environ.get("HCCL_OP_EXPANSION_MODE") == "AIV":
        check_event(stream)


def graph_task_group_begin(stream: torch.Stream) -> None:
    core.begin_task_group(stream, False)
    _grouping.add((stream.device_index, stream.stream_id))


def graph_task_group_end(stream: torch.Stream) -> core.TaskGroup:
    forget(stream)
    return core.end_task_group(stream)


_updating: dict[tuple[int, int], core.TaskGroup] = {}


def graph_task_update_begin(stream: torch.Stream, handle: core.TaskGroup) -> None:
    if not isinstance(handle, core.TaskGroup):
        raise TypeError(f"expected the handle from graph_task_group_end, but got {handle!r}")
    core.begin_task_group(stream, True)
    _updating[stream.device_index, stream.stream_id] = handle


def graph_task_update_end(stream: torch.Stream) -> None:
    handle = _updating.pop((stream.device_index, stream.stream_id), None)
    if handle is None:
        raise RuntimeError("No task update was begun on this stream.")
    core.end_task_update(stream, handle)
