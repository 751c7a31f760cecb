from npusim.runtime import unsimulated as _unsimulated

globals().update(_unsimulated.conditional_nodes())
