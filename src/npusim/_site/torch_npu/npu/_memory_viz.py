"""Snapshots have the form of CUDA's, so torch's own viewers read them."""

from torch.cuda._memory_viz import *
from torch.cuda._memory_viz import (
    _block_extra,
    _block_extra_legacy,
    _frame_filter,
    _frame_fmt,
    _write_blocks,
)
