"""Registers the RPC backend NPU_TENSORPIPE. Its code is imported only when a program uses it.

Source: Ascend/pytorch:torch_npu/distributed/rpc/backend_registry.py.
"""

from typing import Any


def _new_options(rpc_timeout: float, init_method: str, **others: Any) -> Any:
    from npusim.api.rpc_options import NPUTensorPipeRpcBackendOptions

    return NPUTensorPipeRpcBackendOptions(
        rpc_timeout=rpc_timeout, init_method=init_method, **others
    )


def _start_agent(*args: Any, **kwargs: Any) -> Any:
    from npusim.distributed.rpc import start_agent

    return start_agent(*args, **kwargs)


def install(rpc: Any) -> None:
    if rpc.is_available():
        rpc.backend_registry.register_backend("NPU_TENSORPIPE", _new_options, _start_agent)
        rpc.BackendType = rpc.backend_registry.BackendType
