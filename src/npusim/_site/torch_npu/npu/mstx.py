from npusim.runtime.profiler.marks import annotate, mstx
