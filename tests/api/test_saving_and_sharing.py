import copy
import io
import pickle

import pytest
import torch
import torch_npu
from commands import npusim, output, write
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close

from npusim.engine import compat


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    file.seek(0)
    return file


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("location, device", [(None, "npu:1"), ("cpu", "cpu"), ("npu:0", "npu:0")])
def test_save_and_load_keep_views(location, device, zipped):
    x = torch.arange(6.0, device="npu:1")
    file = saved([x, x[2:]], _use_new_zipfile_serialization=zipped)
    whole, tail = torch.load(file, map_location=location, weights_only=True)
    tail.zero_()
    assert (str(whole.device), whole.tolist()) == (device, [0, 1, 0, 0, 0, 0])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_module_is_copied(duplicate):
    module = nn.Linear(3, 2).npu(1)
    other = duplicate(module)
    assert other.weight.data_ptr() != module.weight.data_ptr()
    assert_close(other.state_dict(), module.state_dict())


def test_safetensors(tmp_path):
    files = pytest.importorskip("safetensors.torch")
    tensors = {"x": torch.randn(3, 2).npu().bfloat16()}
    files.save_file(tensors, tmp_path / "x")
    assert_close(files.load_file(tmp_path / "x", device="npu:0"), tensors)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_traced_and_scripted_modules_save_and_load():
    module, x = nn.Sequential(nn.Linear(3, 2), nn.ReLU()).npu(), torch.randn(4, 3).npu()
    for compiled in (torch.jit.script(module), torch.jit.trace(module, x)):
        assert_close(torch.jit.load(io.BytesIO(compiled.save_to_buffer()))(x), module(x))


def test_a_loader_with_workers_pins_its_batches():
    loader = torch.utils.data.DataLoader(torch.arange(8.0), 4, num_workers=1, pin_memory=True)
    batches = list(loader)
    assert all(batch.is_pinned() for batch in batches)
    assert [batch.npu(non_blocking=True).sum().item() for batch in batches] == [6, 22]


def test_spawned_processes_share_a_tensor(tmp_path):
    program = """
import torch

def child(inbox, outbox):
    x = inbox.get()
    x.add_(1)
    outbox.put(str(x.device))

if __name__ == "__main__":
    context = torch.multiprocessing.get_context("spawn")
    inbox, outbox = context.SimpleQueue(), context.SimpleQueue()
    process = context.Process(target=child, args=(inbox, outbox))
    process.start()
    x = torch.arange(4.0, device="npu:1")
    inbox.put(x[1:])
    print(outbox.get(), x.tolist())
    process.join()
    del x
    torch.npu.ipc_collect()
    print(torch.npu.memory_allocated(1))
"""
    done = npusim("run", write(tmp_path / "share.py", program))
    assert output(done).splitlines() == ["npu:1 [0.0, 2.0, 3.0, 4.0]", "0"]


@pytest.fixture
def internal_formats():
    torch.npu.config.allow_internal_format = True
    yield
    torch.npu.config.allow_internal_format = False


@pytest.mark.parametrize(
    "shape, dtype, format, elements",
    [
        ((3, 17, 33), torch.float16, 29, 3 * 32 * 48),
        ((17, 33), torch.int8, 29, 32 * 64),
        ((2, 3, 5, 5), torch.float16, 3, 2 * 16 * 25),
        ((2, 3, 5, 5), torch.float16, 4, 16 * 16 * 25),
    ],
)
def test_a_private_format_pads_its_storage(internal_formats, shape, dtype, format, elements):
    host = torch.randint(9, shape).to(dtype)
    x = torch_npu.npu_format_cast(host.npu(), format)
    assert torch_npu.get_storage_size(x) == elements
    assert torch_npu.npu_format_cast(x, format) is x
    assert torch_npu.get_npu_format(copy.deepcopy(x)) == format
    loaded = torch.load(saved(x))
    assert torch_npu.get_npu_format(loaded) in (0, 2)
    assert torch.equal(loaded.cpu(), host) and torch.equal((x + 0).cpu(), host)
    assert (repr(x) == repr(host)) == compat.PRINTS_FORMATS_FROM_HOST


def test_base_formats_go_by_rank_and_are_relabelled_in_place():
    formats = [torch_npu.get_npu_format(torch.ones([2] * rank).npu() + 1) for rank in (3, 4, 5)]
    assert list(map(str, formats)) == ["ND", "NCHW", "NCDHW"]
    x = torch.ones(1, 1, 1, 2).npu()
    assert ("device" not in repr(x)) == compat.PRINTS_FORMATS_FROM_HOST
    assert torch_npu.npu_format_cast(x, 2) is x
    assert repr(x) == "tensor([[[[1., 1.]]]], device='npu:0')"


@pytest.mark.filterwarnings("ignore:Cannot create tensor")
def test_formats_that_are_not_granted():
    assert torch_npu.get_npu_format(torch_npu.npu_format_cast(torch.ones(4).npu(), 29)) == 2
    assert torch_npu.get_npu_format(torch_npu.npu_format_cast(torch.ones([2] * 4).npu(), 3)) == 0


@pytest.mark.filterwarnings("ignore:Cannot create tensor")
def test_the_format_of_a_reshaped_tensor_follows_its_storage(internal_formats):
    matrix, row = torch.randn(3, 20).half().npu(), torch.ones(60).half().npu()
    tiled = torch_npu.npu_format_cast(matrix.view(-1), 29)
    assert (torch_npu.get_npu_format(tiled), torch_npu.get_storage_size(tiled)) == (29, 16 * 32)
    assert torch.equal(tiled.cpu(), matrix.cpu().view(-1))
    assert torch_npu.get_npu_format(torch_npu.npu_format_cast(row.view(3, 20), 29)) == 2


def test_tensors_without_bytes_have_a_format():
    with FakeTensorMode():
        fake = torch.empty(2, 3, device="npu")
        assert torch_npu.get_npu_format(fake) == 2 and "npu:0" in repr(fake)
    assert torch_npu.get_npu_format(torch.empty(2, device="meta")) == 2
    assert torch_npu.get_npu_format(torch._to_functional_tensor(torch.ones(2).npu())) == 2


def test_an_event_from_another_process_belongs_to_its_device():
    handle = torch.npu.Event(interprocess=True).ipc_handle()
    event = torch.npu.Event.from_ipc_handle(1, handle)
    assert event.device == torch.device("npu:1") and event.query()
