from npugraph_ex.scope import deterministic, limit_core_num
