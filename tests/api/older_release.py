"""A program for torch_npu 2.7.1. test_releases.py runs it, since a process has one release."""

import importlib.metadata

import pytest
import torch
import torch_npu

from npusim import events
from npusim.hardware import gate, releases

REFUSALS = []
events.subscribe(gate.Refusal, REFUSALS.append)


def test_the_version():
    assert torch_npu.__version__ == importlib.metadata.version("torch-npu") == "2.7.1+npusim"


@pytest.mark.parametrize(
    "code",
    [
        "torch_npu.npu_gelu_mul",
        "torch_npu._npu_flash_attention_v3",
        "torch.ops.npu.npu_gelu_mul",
        "torch.ops.atb._npu_flash_attention_v3",
        "torch.npu.ExternalStream",
        "torch.npu.NpuGraphOpHandler",
    ],
)
def test_a_later_name_is_refused_until_the_rule_is_lifted(code):
    with gate.lifted("release-name"):
        assert callable(eval(code))
    with pytest.raises(AttributeError, match=r"(?s)has no attribute.*torch_npu 2\.7\.1") as caught:
        eval(code)
    assert gate.rule_of(caught.value) == "release-name"


def test_a_later_name_cannot_be_imported():
    with pytest.raises(ImportError, match="npu_gelu_mul"):
        from torch_npu import npu_gelu_mul  # noqa: F401


def test_asking_for_a_name_is_no_refusal():
    REFUSALS.clear()
    for _ in range(100):  # Python changes the instructions of code that runs often.
        assert not hasattr(torch_npu, "npu_fusion_attention_v3")
        assert getattr(torch.npu, "host_empty_cache", None) is None
        assert not hasattr(torch.ops.npu, "npu_mla_prolog_v3")
    assert "npu_gelu_mul" not in dir(torch_npu) and "npu_gelu" in dir(torch_npu)
    assert REFUSALS == []


def test_the_other_names_stay():
    assert torch_npu.npu_rms_norm is torch.ops.npu.npu_rms_norm
    assert torch.npu._initialized in (True, False)
    assert torch_npu._npu_format_cast  # It lacks only one overload.
    assert not hasattr(torch.npu, "no_such_name") and not hasattr(torch.ops.npu, "no_such_name")


def test_dynamo_traces_through_the_modules_that_hide_names():
    def function(x):
        return torch.ops.npu.npu_rms_norm(x, x)[0] + torch.npu.current_device()

    x = torch.ones(4).npu()
    assert torch.equal(torch.compile(function, backend="eager", fullgraph=True)(x), function(x))


def test_an_operator_that_only_this_release_has_is_not_simulated():
    with pytest.raises(NotImplementedError, match="not simulated"):
        torch_npu.npu_fused_linear_cross_entropy_loss_with_max_sum_grad()


def test_every_changed_operator_is_found():
    for schema in releases.differences("2.7.1").changed:
        name = torch._C.parse_schema(schema).name.partition("::")[2]
        assert getattr(torch_npu, name).overloads()


def test_an_operator_takes_the_arguments_of_the_release():
    x = torch.randn(1, 2, 2, 64).npu()
    expected = torch.ops.npu.npu_rotary_mul(x, x, x)
    assert torch.equal(torch_npu.npu_rotary_mul(self=x, r1=x, r2=x), expected)
    assert torch_npu.npu_format_cast(x, 2, None).shape == x.shape  # Now a keyword.
    compiled = torch.compile(
        lambda x: torch_npu.npu_rotary_mul(x, x, x), backend="eager", fullgraph=True
    )
    assert torch.equal(compiled(x), expected)
    with pytest.raises(RuntimeError, match="Unknown keyword argument 'rotate'"):
        torch_npu.npu_rotary_mul(x, x, x, rotate=None)
    with pytest.raises(RuntimeError, match="expected at most 4 argument"):
        torch_npu.npu_rotary_mul(x, x, x, "half", None)
    with gate.lifted("release-argument"):
        assert torch.equal(torch_npu.npu_rotary_mul(x, x, x, rotate=None), expected)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_cast_is_contiguous(mode):
    x = torch.arange(6.0).view(2, 3).npu().t()
    with mode():
        assert x.half().view(-1).tolist() == [0, 3, 1, 4, 2, 5]
        assert x.to("npu", torch.half).is_contiguous() and x.to(x.half()).is_contiguous()
        assert x.float() is x


def test_a_cast_has_a_gradient():
    x = torch.ones(2, 3, device="npu", requires_grad=True)
    (x.t().half() * 2).sum().backward()
    assert x.grad.tolist() == [[2] * 3] * 2


def test_internal_formats_are_on_for_the_a2():
    conv, x = torch.nn.Conv2d(1, 1, 1).npu(), torch.ones(1, 1, 4, 4, device="npu")
    with pytest.raises(RuntimeError, match="aclop"), torch.npu.graph(torch.npu.NPUGraph()):
        conv(x)


def test_fused_sgd_needs_no_momentum():
    weight = torch.ones(2).npu()
    weight.grad = torch.ones(2).npu()
    torch.optim.SGD([weight], lr=0.5, fused=True).step()
    assert weight.tolist() == [0.5, 0.5]


def test_an_operator_keeps_the_module_that_torch_finds_it_in():
    assert torch.ops.npu.npu_rms_norm.default.__module__ == "torch._ops.npu"
