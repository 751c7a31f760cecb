from npugraph_ex import compile_fx, register_replacement

from torch_npu.npu.npugraph_ex import inference, scope
