"""The logs that TORCH_NPU_LOGS and `torch._logging.set_logs` turn on in torch_npu's C++.

Source: Ascend/pytorch:torch_npu/_logging/_internal.py and torch_npu/csrc/logging/LogContext.cpp.
"""

import logging
import os
import sys
import time
from collections.abc import Mapping

from torch._logging import _internal

from npusim.hardware import gate
from npusim.hardware.errors import Failure
from npusim.hardware.registry import declare
from npusim.hardware.rule import Rule, Witness

_VARIABLE = declare(
    Rule(
        "logs-variable",
        what="`import torch_npu` fails if TORCH_NPU_LOGS names a log that does not exist.",
        sources=("Ascend/pytorch:torch_npu/_logging/_internal.py",),
        remedy="Use the names that the message lists, or unset TORCH_NPU_LOGS.",
        witness=Witness.varying(
            'import importlib\nos.environ["TORCH_NPU_LOGS"] = "$"\nimportlib.reload(torch_npu)',
            "memroy",
            "memory",
        ),
    )
)
_SAME_NAMES = ("memory", "dispatch", "recovery", "op_plugin", "env", "acl", "npugraph")
_ALIASES = {name: name for name in _SAME_NAMES} | {
    "dispatch_time": "dispatch.time",
    "silent": "silent_check",
    "shmem": "symmetric_memory",
    "aclgraph": "npugraph",
}


class _LogContext:
    levels: Mapping[str, int] | None = None
    """None while torch's own levels hold."""

    @staticmethod
    def GetInstance() -> "_LogContext":
        return _context

    def setLogs(self, levels: Mapping[str, int]) -> None:
        self.levels = dict(levels)


_context = _LogContext()


def _level_of(log: str) -> int:
    own = _context.levels
    levels = _internal.log_state.log_qname_to_level if own is None else own
    while log and log not in levels:
        log = log.rpartition(".")[0]
    return int(levels.get(log, logging.WARNING))


def info(log: str, text: str) -> None:
    if _level_of(log) <= logging.INFO:
        print(f"I{time.strftime('%m%d %H:%M:%S')} npusim] {text}", file=sys.stderr, flush=True)


def install() -> None:
    for alias, name in _ALIASES.items():
        _internal.register_log(alias, f"torch_npu.{name}")
    if "TORCH_NPU_LOGS" in os.environ:
        _internal.LOG_ENV_VAR = "TORCH_NPU_LOGS"
        try:
            _internal._init_logs()
        except ValueError as error:
            _internal.LOG_ENV_VAR = "TORCH_LOGS"
            gate.refuse(_VARIABLE, Failure(str(error), ValueError))
