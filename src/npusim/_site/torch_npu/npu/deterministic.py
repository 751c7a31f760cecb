from npusim.runtime.tuning import (
    disable_deterministic_with_backward,
    enable_deterministic_with_backward,
)
