"""Differences between the supported versions of torch, and of the torch_npu that goes with each."""

import re
import sys

import torch

TORCH = tuple(int(part) for part in re.findall(r"\d+", torch.__version__)[:2])

# The generator keeps one pair of tensors for all graphs. Goes when 2.10 is dropped.
GRAPH_STATE_IN_GENERATOR = TORCH < (2, 11)
# torch.npu.graph runs the garbage collector first. Goes when 2.8 is dropped.
COLLECTS_BEFORE_CAPTURE = TORCH < (2, 9)
# Dynamo marks the nodes of a stream's block. Goes when 2.9 is dropped.
DYNAMO_ANNOTATES_STREAMS = TORCH >= (2, 10)
# See patches/own/constant_floats.py. Goes when 2.12 is dropped.
CONSTANT_FLOATS_CRASH_DYNAMO = TORCH < (2, 13)
# Before, `npugraphs` takes every graph for a forward pass that awaits its backward. Goes with 2.10.
NPUGRAPHS_KNOWS_INFERENCE = TORCH >= (2, 11)
# nn.DataParallel runs its replicas through torch.cuda. Goes when 2.9 is dropped.
REPLICAS_NEED_CUDA = TORCH < (2, 10)
# See patches/own/pipelining.py. Goes when 2.9 is dropped.
PIPELINE_WARM_UP_MIXES_DTYPES = TORCH == (2, 9)
# Before, the ring attention has another place and other arguments. Goes when 2.9 is dropped.
HAS_CONTEXT_PARALLEL_PACKAGE = TORCH >= (2, 10)
# Inductor switches streams through torch.cuda, and may put a wait before the kernel that it waits
# for. So its kernels stay on the caller's stream, as on older versions. Goes when 2.12 is dropped.
INDUCTOR_MISORDERS_STREAMS = TORCH == (2, 12)
# torch_npu prints a tensor whose format is not ND as its CPU copy. No release branch for an older
# torch does so. Goes when 2.12 is dropped.
PRINTS_FORMATS_FROM_HOST = TORCH >= (2, 13)


def refresh_traced_stream() -> None:
    """Tells a compiled graph that the current stream has changed since it was called."""
    table = sys.modules.get("torch._dynamo.graph_bytecode_inputs")
    if table is not None and hasattr(table, "set_external_object_by_index"):
        table.set_external_object_by_index(
            table.CURRENT_STREAM_INDEX, torch.accelerator.current_stream()
        )
