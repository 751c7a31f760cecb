"""torch_npu's own sanitizer."""

import sys

import pytest
import torch
from commands import npusim as command
from torch.cuda._sanitizer import CUDASanitizerErrors

from npusim.check.sanitizer import Watcher


@pytest.fixture
def watcher():
    with Watcher() as watcher:
        yield watcher


def test_the_variable_turns_a_race_into_the_hardwares_error():
    race = "import torch; x = torch.ones(4, device='npu')\n"
    race += "with torch.npu.stream(torch.npu.Stream()): x + 1"
    arguments = "exec", "--check", "off", "--", sys.executable, "-c", race
    assert command(*arguments).returncode == 0
    assert (
        CUDASanitizerErrors.__name__ in command(*arguments, env={"TORCH_NPU_SANITIZER": "1"}).stderr
    )


@pytest.mark.parametrize("remedy", [None, "record_stream", "wait", "synchronize"])
def test_a_use_on_another_stream_needs_a_remedy_before_the_free(watcher, remedy):
    x, side = torch.ones(4, device="npu"), torch.npu.Stream()
    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        x[1:] + 1
    if remedy == "record_stream":
        x.record_stream(side)
    elif remedy == "wait":
        torch.npu.current_stream().wait_stream(side)
    elif remedy == "synchronize":
        torch.npu.synchronize()
    expected = [] if remedy else [side.npu_stream]
    assert [error.usage_stream for error in watcher.flush_record_stream_warnings()] == expected
    del x
    assert len(watcher.record_stream_errors) == 2 * len(expected)
