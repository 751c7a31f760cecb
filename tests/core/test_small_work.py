"""The core's own loops for small tensors give the bits and the errors of the CPU's kernels."""

import math
import operator

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

SPECIAL = [0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, 1e-45, 1e-38, 3.4e38, 1 / 3]
NUMBERS = [*SPECIAL, 0, -7, 2**24 + 1, 2**62 + 2**38 + 1, 1e300, 1e-300, 0.1, True]
OPERATIONS = [
    *(operator.add, operator.sub, operator.mul, operator.truediv),
    *(operator.iadd, operator.isub, operator.imul, operator.itruediv),
]
each_operation = pytest.mark.parametrize("operation", OPERATIONS, ids=lambda each: each.__name__)


def assert_same_bits(found, expected):
    """The sign and the payload of a NaN are not defined."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    found = found.cpu()
    assert torch.equal(found.isnan(), expected.isnan())
    bits = [each.masked_fill(each.isnan(), 0).view(torch.int32) for each in (found, expected)]
    assert torch.equal(*bits)


def any_floats(*shape, seed):
    generator = torch.Generator().manual_seed(seed)
    bits = torch.randint(-(2**31), 2**31, shape, generator=generator)
    return bits.to(torch.int32).view(torch.float32)


@each_operation
@pytest.mark.parametrize("shape", [(), (1,), (3,), (4,), (2, 1, 19), (32767,), (32768,)], ids=str)
def test_two_tensors_give_the_bits_of_the_cpu(operation, shape):
    a, b = any_floats(*shape, 1, seed=0)[..., 0], any_floats(*shape, 1, seed=1)[..., 0]
    assert_same_bits(operation(a.npu(), b.npu()), operation(a.clone(), b))


@each_operation
def test_special_values_give_the_bits_of_the_cpu(operation):
    a, b = torch.cartesian_prod(*[torch.tensor(SPECIAL)] * 2).t().contiguous()
    assert_same_bits(operation(a.npu(), b.npu()), operation(a.clone(), b))


@each_operation
def test_a_number_gives_the_bits_of_the_cpu(operation):
    a = torch.cat([torch.tensor(SPECIAL), any_floats(500, seed=2), torch.arange(500) / 7])
    for number in NUMBERS[: -1 if "sub" in operation.__name__ else None]:
        assert_same_bits(operation(a.npu(), number), operation(a.clone(), number))


@pytest.mark.parametrize("value", [1, 1.0, -0.001, 1e30])
@pytest.mark.parametrize("name", ["addcdiv", "addcmul"])
def test_three_tensors_give_the_bits_of_the_cpu(name, value):
    torch.manual_seed(0)
    for operands in (torch.randn(3, 1023), any_floats(3, 1023, seed=3)):
        a, b, c = operands.npu()
        expected = getattr(torch, name)(*operands, value=value)
        assert_same_bits(getattr(a, name)(b, c, value=value), expected)
        assert_same_bits(getattr(a, f"{name}_")(b, c, value=value), expected)


@pytest.mark.parametrize("weight", [0.0, 0.1, -0.3, 0.49999997, 0.49999999, 0.5, 0.9, 2])
def test_lerp_gives_the_bits_of_the_cpu(weight):
    torch.manual_seed(0)
    for operands in (torch.randn(2, 1023), any_floats(2, 1023, seed=4)):
        a, b = operands.npu()
        expected = torch.lerp(*operands, weight)
        assert_same_bits(a.lerp(b, weight), expected)
        assert_same_bits(a.lerp_(b, weight), expected)


def test_alpha_is_used():
    x = torch.ones(5).npu()
    assert torch.add(x, x, alpha=3).tolist() == [4] * 5
    assert x.sub_(2, alpha=1.5).tolist() == [-2] * 5


def test_a_slice_changes_only_its_own_elements():
    x = torch.ones(12).npu()
    x[1:6].mul_(3).add_(x[7:])
    assert x.tolist() == [1] + [4] * 5 + [1] * 6


@pytest.mark.parametrize("method", ["add_", "copy_"])
def test_operands_that_partly_overlap_are_an_error(method):
    x = torch.ones(20).npu()
    with pytest.raises(RuntimeError, match="refer to a single memory location"):
        getattr(x[1:], method)(x[:-1])


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.data(), st.lists(st.sampled_from([1, 2, 9]), max_size=4))
def test_a_copy_gives_the_values_of_the_cpu(data, shape):
    dtype = data.draw(st.sampled_from([torch.float32, torch.int64, torch.int16]))
    order = data.draw(st.permutations(range(len(shape))))
    steps = [data.draw(st.sampled_from([0, 1, 2])) for _ in shape]
    strides = [step * math.prod(shape[dim + 1 :]) for dim, step in enumerate(steps)]
    values = torch.arange(2 * math.prod(shape) + 3).to(dtype)

    def copy(device):
        source = values.to(device).as_strided(shape, strides, 3)
        target = torch.zeros([shape[dim] for dim in order], dtype=dtype, device=device)
        return target.permute([order.index(dim) for dim in range(len(shape))]).copy_(source)

    assert copy("npu").tolist() == copy("cpu").tolist()


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.data(), st.lists(st.sampled_from([1, 2, 9]), min_size=1, max_size=4))
def test_cat_gives_the_values_of_the_cpu(data, shape):
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    dtypes = st.sampled_from([torch.float32] * 4 + [torch.int32])
    parts = []
    for length in data.draw(st.lists(st.sampled_from([0, 1, 3, 8]), min_size=1, max_size=5)):
        shape[dim] = length
        values = torch.arange(math.prod(shape)).add(1000 * len(parts)).to(data.draw(dtypes))
        other = data.draw(st.integers(0, len(shape) - 1))
        parts.append(values.view(shape).transpose(0, other).contiguous().transpose(0, other))
    on_device = [torch.empty_like(part, device="npu").copy_(part) for part in parts]
    found, expected = torch.cat(on_device, dim), torch.cat(parts, dim)
    assert (found.dtype, found.tolist()) == (expected.dtype, expected.tolist())
    assert found.is_contiguous()


def test_cat_of_sizes_that_differ_is_an_error():
    with pytest.raises(RuntimeError):
        torch.cat([torch.ones(2, 16).npu(), torch.ones(3, 8).npu()], 1)
