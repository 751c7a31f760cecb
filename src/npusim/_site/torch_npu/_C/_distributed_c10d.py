from npusim.api.parallel_store import ParallelStore
from npusim.distributed.backend import ProcessGroupHCCL
from npusim.distributed.flight_recorder import dump as _dump_hccl_trace
from npusim.distributed.flight_recorder import dump_json as _dump_hccl_trace_json

ProcessGroupLCCL = ProcessGroupHCCL


def _is_support_hccl_comm_name() -> bool:
    return True
