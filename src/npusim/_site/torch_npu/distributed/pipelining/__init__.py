from npusim.api.pipelining import pipeline
