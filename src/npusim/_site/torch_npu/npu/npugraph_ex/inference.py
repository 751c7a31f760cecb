from npugraph_ex.inference import cache_compile, readable_cache
