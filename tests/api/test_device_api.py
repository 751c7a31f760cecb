"""Devices, streams, events, generators and mixed precision, through torch.npu."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch_npu
from commands import output, python
from torch import nn

from npusim.api.npu import environment


def test_the_device_is_torchs_accelerator():
    assert torch.npu is torch_npu.npu
    assert torch.accelerator.current_accelerator().type == "npu"
    assert torch.accelerator.device_count() == torch.npu.device_count() == 2
    assert torch.npu.get_device_properties(1).name == torch.npu.get_device_name() == "Ascend910B4"


def test_the_current_device_is_per_thread():
    with torch.npu.device(1), ThreadPoolExecutor(1) as pool:
        assert torch.ones(1).npu().device == torch.device("npu:1")
        assert pool.submit(torch.npu.current_device).result() == 0
    assert torch.npu.current_device() == 0


@pytest.mark.parametrize(
    "use",
    [
        lambda: torch.npu.set_device(2),
        lambda: torch.ones(1, device="npu:100"),
        lambda: torch.ones(1).to("npu:2"),
        lambda: torch.npu.Stream(7),
        lambda: torch.Generator("npu:5"),
    ],
)
def test_a_device_that_does_not_exist(use):
    torch.npu.init()
    with pytest.raises(RuntimeError, match="107001"):
        use()
    assert torch.npu.current_device() == 0


def test_a_bad_index_for_a_name():
    with pytest.raises(AssertionError, match=r"(?s)Invalid device id.*ERR00003"):
        torch.npu.get_device_name(2)


def test_visible_devices_and_fork():
    program = """
import os, npusim; npusim.activate(devices=4)
import torch
for listed in ("", "1,3", "3,1", "0,,1", "1,2x,3", "9"):
    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = listed
    print(torch.npu.device_count(), flush=True)
os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "1,2,3"
torch.npu.get_device_name(0)
assert not torch.npu.is_initialized()
torch.npu.get_device_name()
assert torch.npu.is_initialized()
x = torch.ones(1, device="npu")
del os.environ["ASCEND_RT_VISIBLE_DEVICES"]
print(torch.npu.device_count(), flush=True)
if os.fork() == 0:
    try:
        x + 1
    except RuntimeError as error:
        print("Cannot re-initialize NPU in forked subprocess" in str(error), flush=True)
    os._exit(0)
os.wait()
"""
    assert output(python(program)).split() == ["0", "2", "0", "1", "2", "0", "3", "True"]


def test_streams_come_from_a_pool_and_are_per_thread():
    streams = [torch.npu.Stream() for _ in range(33)]
    assert len(set(streams)) == 32
    assert repr(streams[0]).startswith("<torch_npu.npu.Stream device=npu:0 npu_stream=0x")
    seen = []
    with torch.npu.stream(streams[0]):
        assert torch.npu.current_stream() == torch.accelerator.current_stream() == streams[0]
        thread = threading.Thread(target=lambda: seen.append(torch.npu.current_stream()))
        thread.start()
        thread.join()
    assert seen == [torch.npu.default_stream()] == [torch.npu.current_stream()]


def test_a_stream_context_switches_device_too():
    with torch.npu.stream(torch.npu.Stream(1)):
        assert torch.npu.current_device() == 1
    assert torch.npu.current_device() == 0
    assert torch.npu.current_stream(1) == torch.npu.default_stream(1)


def test_events():
    start, end = torch.npu.Event(enable_timing=True), torch.npu.Event(enable_timing=True)
    assert repr(start) == "<torch_npu.npu.Event uninitialized>"
    start.record()
    with pytest.raises(RuntimeError, match="Both events must be recorded"):
        start.elapsed_time(end)
    end.record()
    assert end.query() and start.elapsed_time(end) >= 0
    with pytest.raises(RuntimeError, match="does not match recording stream's device"):
        start.record(torch.npu.Stream(1))


def test_copies_between_devices_are_ordered():
    x = torch.arange(4.0, device="npu:0") * 2
    assert (x.to("npu:1") + 1).tolist() == [1, 3, 5, 7]


def test_seeds_and_state():
    torch.manual_seed(3)
    host_state, state = torch.get_rng_state(), torch.npu.get_rng_state()
    first = nn.functional.dropout(torch.randn(99, device="npu"))
    assert torch.equal(torch.get_rng_state(), host_state)
    assert not torch.equal(torch.npu.get_rng_state(), state)
    assert torch.equal(torch.npu.get_rng_state(1), state)
    torch.npu.set_rng_state(state)
    assert torch.equal(nn.functional.dropout(torch.randn(99, device="npu")), first)
    assert torch.npu.initial_seed() == torch.npu.default_generators[0].initial_seed() == 3


def test_a_generator_of_ones_own():
    def draw():
        return torch.rand(9, device="npu", generator=torch.Generator("npu").manual_seed(1))

    assert torch.equal(draw(), draw())
    with pytest.raises(RuntimeError, match="Expected a 'npu' device type for generator"):
        torch.rand(9, device="npu", generator=torch.Generator())
    with pytest.raises(RuntimeError, match="wrong size"):
        torch.npu.set_rng_state(torch.zeros(3, dtype=torch.uint8))


def test_autocast_follows_the_devices_lists():
    x = torch.rand(4, 4, device="npu")
    with torch.npu.amp.autocast():
        half = x @ x
        assert half.dtype == torch.float16
        assert half.softmax(0).dtype == half.exp().dtype == half.norm().dtype == torch.float32
        assert torch.addcmul(half, half, x).dtype == torch.float32
        assert nn.functional.interpolate(half[None], scale_factor=2).dtype == torch.float16
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            nn.functional.binary_cross_entropy(x, x)
    with torch.autocast("npu", torch.bfloat16):
        assert nn.functional.linear(x, x).dtype == torch.bfloat16


@pytest.mark.parametrize("dynamic, scale", [(True, 2.0), (False, 4.0)])
def test_the_scaler_skips_an_overflow_if_dynamic(dynamic, scale, capsys):
    weight = torch.ones(2, device="npu", requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.5)
    scaler = torch.npu.amp.GradScaler(4.0, 2.0, 0.5, 100, dynamic)
    for factor in (1.0, float("inf")):
        optimizer.zero_grad()
        scaler.scale((weight * factor).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (weight.tolist() == [0.5, 0.5]) == dynamic
    assert ("Gradient overflow. Skipping step" in capsys.readouterr().out) == dynamic
    assert (scaler.get_scale(), scaler.state_dict()["dynamic"]) == (scale, dynamic)


def test_legacy_tensor_types():
    x = torch.npu.LongTensor([1, 2])
    assert isinstance(x, torch.npu.LongTensor) and not isinstance(x.cpu(), torch.npu.LongTensor)
    assert x.type(torch.npu.HalfTensor).type() == "torch.npu.HalfTensor"
    assert torch.npu.FloatTensor(2, 3).shape == (2, 3)


def test_a_weak_reference_does_not_keep_memory():
    x = torch.arange(6.0, device="npu")[2:]
    weak = torch_npu._C._weak_ref_tensor(x)
    assert weak.tolist() == [2, 3, 4, 5]
    before = torch.npu.memory_allocated()
    del x
    assert torch.npu.memory_allocated() == before - 512
    with pytest.raises(ValueError, match="not NPU memory"):
        torch_npu._C._construct_storage_from_data_pointer(4096, torch.device("npu"), 8)


def test_host_memory_can_be_registered():
    host, runtime = torch.zeros(8), torch.npu.npurt()
    assert runtime.npuHostRegister(host.data_ptr(), host.nbytes, 0) == 0
    assert host.is_pinned()
    assert runtime.npuHostUnregister(host.data_ptr()) == 0
    assert not host.is_pinned()


def test_an_external_stream():
    handle, runtime = ctypes.c_void_p(), torch.npu.npurt()
    assert runtime.npuStreamCreate(8) != 0
    assert runtime.npuStreamCreate(ctypes.addressof(handle)) == 0
    assert torch.npu.ExternalStream(handle.value).npu_stream == handle.value


def test_sync_debug_mode():
    x = torch.ones((), device="npu")
    torch.npu.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="called a synchronizing NPU operation"):
            x.item()
    finally:
        torch.npu.set_sync_debug_mode(0)
    assert x.item() == 1


def test_deterministic_mode_fills_new_memory_when_asked():
    torch.utils.deterministic.fill_uninitialized_memory = True
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.empty(3, device="npu").isnan().all()
        assert torch.ones(1, dtype=torch.int8).npu().resize_(3).tolist() == [1, 127, 127]
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("wrong", [{"stream_id": 99999}, {"device_index": -1}, {"device_type": 1}])
def test_a_stream_is_rebuilt_only_from_a_real_one(wrong):
    stream = torch.npu.Stream()
    fields = {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}
    assert torch.npu.Stream(**fields) == stream
    with pytest.raises(RuntimeError, match="Unrecognized NPU stream"):
        torch.npu.Stream(**fields | wrong)


@pytest.mark.parametrize("method", ["synchronize", "query"])
def test_the_host_cannot_wait_for_an_external_stream(method):
    with pytest.raises(RuntimeError, match=r"(?i)external NPU stream"):
        getattr(torch.npu.ExternalStream(torch.npu.Stream().npu_stream), method)()


@pytest.mark.parametrize(
    "text, phrase",
    [
        (None, "is invalid"),
        ("{", "Failed to parse"),
        ("[]", "lacks 'defaultDevice'"),
        ('{"defaultDevice": {"default_device": "1"}}', "requires"),
        ('{"DefaultDevice": {"default_device": "0"}}', "keys are case-sensitive"),
    ],
)
def test_a_bad_start_up_file_is_refused(text, phrase, tmp_path, monkeypatch):
    path = tmp_path / "acl.json"
    if text:
        path.write_text(text)
    monkeypatch.setenv("TORCH_ACL_INIT_CONFIG_PATH", str(path))
    with pytest.raises(RuntimeError, match=phrase):
        environment.check()
    path.write_text('\r\n{"defaultDevice":\r\n\r\n{"default_device": "0"}}\r\n', "utf-8-sig")
    environment.check()


def test_one_optimizers_overflow_skips_the_next_ones_step():
    scaler = torch.npu.amp.GradScaler()
    weights = [nn.Parameter(torch.ones(1).npu()) for _ in range(2)]
    scaler.scale(weights[0] * torch.inf + weights[1]).backward()
    for optimizer in [torch.optim.SGD([weight], lr=1) for weight in weights]:
        scaler.step(optimizer)
    assert [weight.item() for weight in weights] == [1, 1]


def test_an_unknown_option_is_refused():
    with pytest.raises(RuntimeError, match="invalid npu option name:ACL_OP_SELECT_IMPL"):
        torch.npu.set_option({"ACL_OP_SELECT_IMPL": "high_precision"})


def test_after_a_restart_a_tensor_must_be_restored():
    code = """
        import npusim; npusim.activate()
        import pytest, torch
        stale, restored = torch.ones(2).npu(), torch.ones(2).npu()
        torch.npu.restart_device(0, rebuild_all_resources=True)
        for use in (stale.cpu, stale.neg):
            with pytest.raises(RuntimeError, match="There is unsafe data"):
                use()
        print((restored.copy_(torch.zeros(2)) + torch.ones(2).npu()).tolist())
    """
    assert output(python(code)) == "[1.0, 1.0]"


def test_the_device_is_always_idle():
    assert torch.npu.utilization() == torch.npu.utilization("npu:1") == 0
    with pytest.raises(AssertionError, match="Invalid device"):
        torch.npu.utilization(99)
