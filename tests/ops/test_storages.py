import pytest
import torch
import torch_npu


def test_change_data_ptr_moves_a_tensor_and_its_views():
    whole, part = torch.arange(8.0).npu(), torch.zeros(2, 2).npu()
    row, before = part[1], torch.npu.memory_allocated()
    torch_npu.npu_change_data_ptr(part, whole, 3)
    assert row.tolist() == [5, 6]
    assert torch.npu.memory_allocated() == before - 512
    part.zero_()
    assert whole.tolist() == [0, 1, 2, 0, 0, 0, 0, 7]


@pytest.mark.parametrize(
    "phrase, dtypes, index",
    [
        ("greater than zero", (torch.half, torch.half), -1),
        ("same dtype", (torch.half, torch.float), 0),
        ("Only supports", (torch.int32, torch.int32), 0),
        ("Offsets overflow", (torch.float, torch.float), 2**40),
    ],
)
def test_change_data_ptr_refuses(phrase, dtypes, index):
    part, whole = (torch.ones(4, dtype=dtype).npu() for dtype in dtypes)
    with pytest.raises(RuntimeError, match=phrase):
        torch_npu.npu_change_data_ptr(part, whole, index)
    assert part.tolist() == [1] * 4


def test_a_shrunk_storage_can_be_read_within_its_block_only():
    small, large = torch.ones(16).npu(), torch.ones(4096).npu()
    for tensor in (small, large):
        tensor.untyped_storage().resize_(16)
    assert small.clone()[:4].tolist() == [1] * 4
    with pytest.raises(RuntimeError, match="has no memory for its elements"):
        large.clone()


def test_swapped_memory_takes_none_of_the_devices():
    before = torch.npu.memory_allocated(1)
    x = torch_npu.empty_with_swapped_memory([256, 4], dtype=torch.half, device="npu:1")
    assert torch.npu.memory_allocated(1) == before
    assert (x.device, x.dtype, x.shape) == (torch.device("npu:1"), torch.half, (256, 4))
    assert x.fill_(2).sum().item() == 2048
    assert torch_npu.empty_with_swapped_memory([0]).shape == (0,)
