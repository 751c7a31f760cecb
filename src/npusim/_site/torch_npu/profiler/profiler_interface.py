from npusim.runtime.profiler.options import supported_activities
