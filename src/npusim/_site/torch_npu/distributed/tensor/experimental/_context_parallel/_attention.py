from torch.distributed.tensor.experimental._context_parallel import _attention

from npusim.patches.mirrored import context_parallel

context_parallel.install(_attention)
