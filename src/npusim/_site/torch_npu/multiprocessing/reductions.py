from npusim.patches.multiprocessing import reduce_event as _npu_reduce_event
from npusim.patches.multiprocessing import reduce_tensor as _npu_reduce_tensor
from npusim.runtime.sharing import rebuild_npu_tensor
from npusim.runtime.streams import Event as _Event

rebuild_npu_event = _Event.from_ipc_handle
