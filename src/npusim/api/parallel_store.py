"""torch_npu's store for large jobs. It behaves as TCPStore does, and here it is one.

Source: Ascend/pytorch:torch_npu/distributed/rendezvous.py, and csrc/distributed/Init.cpp.
"""

from datetime import timedelta
from typing import Any

from torch.distributed import TCPStore


class ParallelStore(TCPStore):
    """The agents and tiers only spread the load, so their arguments change nothing."""

    def __init__(
        self,
        host: str = "127.0.0.1",
        port: int = 29500,
        world_size: int = -1,
        agent_run: bool = False,
        agent_pid: int = -1,
        is_server: bool = False,
        enable_tiered: bool = False,
        timeout: timedelta = timedelta(seconds=300),
        wait_workers: bool = True,
        multi_tenant: bool = False,
    ) -> None:
        size = world_size if world_size > 0 else None
        super().__init__(host, port, size, is_server, timeout, wait_workers, multi_tenant)

    def set(self, key: str, value: Any) -> None:
        """Unlike TCPStore's, it returns only when the server has the value."""
        super().set(key, value)
        self.check([key])
