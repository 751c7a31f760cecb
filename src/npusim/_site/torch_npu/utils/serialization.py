from torch import load

from npusim.runtime.utilities import save_async
