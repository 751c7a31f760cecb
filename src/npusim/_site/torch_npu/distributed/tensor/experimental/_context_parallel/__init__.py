from torch.distributed.tensor.experimental._context_parallel import *

from torch_npu.distributed.tensor.experimental._context_parallel import _attention
