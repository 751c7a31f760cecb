import os

import pytest
import torch
from torch_npu import utils


def test_combined_tensors_share_one_buffer():
    parts = [torch.ones(2, 2, device="npu"), torch.nn.Parameter(torch.zeros(3, device="npu"))]
    combined = utils.npu_combine_tensors(parts)
    combined += 1
    assert [part.flatten().tolist() for part in parts] == [[2] * 4, [1] * 3]
    assert utils.get_part_combined_tensor(combined, 3, 2).tolist() == [2, 1]
    assert utils.is_combined_tensor_valid(combined, parts)
    assert not utils.is_combined_tensor_valid(combined, [parts[0].clone()])
    assert [part.untyped_storage().nbytes() for part in parts] == [16, 12]
    del combined
    torch.full((7,), 9.0, device="npu")
    assert parts[1].tolist() == [1] * 3
    with pytest.raises(RuntimeError, match="must be on NPU"):
        utils.npu_combine_tensors([torch.ones(1)])


def test_affinity_is_set_and_restored():
    before = os.sched_getaffinity(0)
    utils.set_thread_affinity([min(before), min(before)])
    during = os.sched_getaffinity(0)
    utils.reset_thread_affinity()
    assert (during, os.sched_getaffinity(0)) == ({min(before)}, before)
    with pytest.raises(ValueError, match="Invalid core range"):
        utils.set_thread_affinity([3, 1])


def test_save_async(tmp_path):
    utils.save_async({"x": torch.arange(3).npu()}, tmp_path / "x.pt")
    assert torch.load(tmp_path / "x.pt")["x"].tolist() == [0, 1, 2]


def test_a_parallel_store_shares_values():
    from torch_npu.distributed import ParallelStore

    server = ParallelStore(port=0, is_server=True, agent_run=True, wait_workers=False)
    ParallelStore(port=server.port).set("key", "value")
    assert server.get("key") == b"value"


def test_the_launcher_takes_its_own_option():
    from torch_npu.distributed.run import parse_args

    given = parse_args(["--enable_tiered_parallel_tcpstore", "true", "train.py"])
    assert (given.enable_tiered_parallel_tcpstore, given.training_script) == ("true", "train.py")


def test_a_device_of_an_unknown_type_means_the_current_one():
    with torch.npu.device(1):
        assert torch.npu.Stream(-7.5).device_index == 1


def test_the_path_manager_checks_a_path(tmp_path):
    from torch_npu.utils._path_manager import PathManager

    PathManager.check_directory_path_writeable(tmp_path)
    with pytest.raises(RuntimeError, match="does not exist"):
        PathManager.check_directory_path_readable(tmp_path / "absent")
