from npusim.compile.torchscript import optimize
