from npusim.runtime.tuning import fft_plan_cache
from torch_npu.npu._backends import *
