from npusim.api.unsimulated import placeholders as _placeholders
from npusim.engine import compat as _compat

if _compat.HAS_CONTEXT_PARALLEL_PACKAGE:
    from torch_npu.distributed.tensor.experimental._context_parallel import context_parallel
else:
    globals().update(_placeholders(__name__, "context_parallel"))

__all__ = ["context_parallel"]
