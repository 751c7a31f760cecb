"""Writes the flight recorder's record to a file: when a call fails, or on request through a pipe.

Source: `heartbeatMonitor` in Ascend/pytorch:torch_npu/csrc/distributed/ProcessGroupHCCL.cpp.
"""

import functools
import os
import threading
from pathlib import Path

from npusim.distributed import flight_recorder
from npusim.distributed.transport import Link
from npusim.hardware.errors import log_warning


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "y", "yes", "t", "true")


def _write(rank: int) -> None:
    stem = os.environ.get("TORCH_HCCL_DEBUG_INFO_TEMP_FILE", "/tmp/hccl_trace_rank_")
    try:
        Path(f"{stem}{rank}").write_bytes(flight_recorder.dump())
    except OSError as error:
        log_warning(f"The flight recorder could not write its file: {error}")


def _serve(pipe: int, rank: int) -> None:
    while os.read(pipe, 128):
        _write(rank)


@functools.cache
def _listen(path: Path, rank: int) -> None:
    path.unlink(missing_ok=True)
    os.mkfifo(path)
    # While it is open for writing too, a read waits for the next request.
    pipe = os.open(path, os.O_RDWR)
    threading.Thread(target=_serve, args=(pipe, rank), name="hccl dumps", daemon=True).start()


def watch(link: Link) -> None:
    if not _is_on("TORCH_HCCL_ENABLE_MONITORING"):
        return
    rank = link.members[link.rank]
    if _is_on("TORCH_HCCL_DUMP_ON_TIMEOUT"):
        link.on_failed_call = functools.partial(_write, rank)
    if stem := os.environ.get("TORCH_HCCL_DEBUG_INFO_PIPE_FILE"):
        _listen(Path(f"{stem}{rank}.pipe"), rank)
