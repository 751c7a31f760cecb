"""Compares the device with the CPU on PyTorch's OpInfo database, in float32.

Run it with `npusim run --check error`. Every sample runs forward and backward, contiguous and
not. The first samples also run forward in other dtypes, only to see which are refused. It exits
with 1 if an operator differs and is not in EXCEPTIONS, or if the refused calls are not those of
refused.txt.
"""

import argparse
import collections
import faulthandler
import itertools
import sys
import warnings
from unittest import mock

import pins
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

from npusim.hardware.gate import lifted, rule_of
from npusim.hardware.rules.results import RULES as RESULTS

OTHER_DTYPES = ("float16", "bfloat16", "float64", "int32", "int64", "bool", "complex64")
OTHER_SAMPLES = 4

UNINITIALIZED = {
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
}
"""Only their shapes and dtypes are compared, as for the samples that draw random numbers."""

DENSE_ON_HOST = {"nn.functional.scaled_dot_product_attention"}
"""Ascend keeps its fused kernel for strided inputs. The CPU changes to a formula that rounds in
another way, so it gets contiguous inputs."""

EXCEPTIONS = {
    "double": "as on hardware, a cast to float64 gives float32",
    "to": "one sample casts to float64, which gives float32",
    "float_power": "it casts to float64, which gives float32",
}


def is_device(value):
    return isinstance(value, (str, torch.device)) and str(value).startswith("npu")


def to_host(value):
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().requires_grad_(value.requires_grad)
    return value


def to_host_with_base(value):
    """as_strided can reach the elements around a view."""
    if not isinstance(value, torch.Tensor) or value._base is None:
        return to_host(value)
    view = (
        value._base.detach().cpu().as_strided(value.shape, value.stride(), value.storage_offset())
    )
    return view.requires_grad_(value.requires_grad)


def host_sample(op, sample):
    copy = sample.transform(to_host_with_base if op.name == "as_strided" else to_host)
    copy.args = tuple("cpu" if is_device(value) else value for value in copy.args)
    copy.kwargs = {key: "cpu" if is_device(value) else value for key, value in copy.kwargs.items()}
    return copy


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def noncontiguous(sample):
    is_sparse = any(t.layout != torch.strided for t in tensors((sample.input, sample.args)))
    return sample if is_sparse else sample.noncontiguous()


def forward(op, sample):
    return op(sample.input, *sample.args, **sample.kwargs)


def backward(sample, result):
    inputs = [t for t in tensors((sample.input, sample.args, sample.kwargs)) if t.requires_grad]
    outputs = [t for t in tensors(sample.output_process_fn_grad(result)) if t.requires_grad]
    if not inputs or not outputs:
        return []
    generator = torch.Generator().manual_seed(0)
    seeds = [torch.randn(t.shape, dtype=t.dtype, generator=generator).to(t.device) for t in outputs]
    return torch.autograd.grad(outputs, inputs, seeds, allow_unused=True)


def assert_agree(actual, expected, shape_only):
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if shape_only and isinstance(wanted, torch.Tensor):
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        elif wanted is None:
            assert got is None
        else:
            torch.testing.assert_close(to_host(got), wanted, equal_nan=True)


def is_random(op, sample):
    """Whether the CPU draws numbers for it. OpInfo seeds, and restores the state, around a call."""
    with mock.patch("torch.manual_seed"), mock.patch("torch.set_rng_state"):
        before = torch.get_rng_state()
        forward(op, sample)
        return not torch.equal(before, torch.get_rng_state())


def forward_on_host(op, sample):
    """Ascend's fused attention needs rank 4. From torch 2.14 the CPU's takes rank 3 too."""
    if op.name in DENSE_ON_HOST and sample.input.dim() != 4:
        with sdpa_kernel(SDPBackend.MATH):
            return forward(op, sample)
    return forward(op, sample)


def compare_sample(op, on_device, on_host):
    try:
        expected = forward_on_host(op, on_host)
    except Exception:
        return 0
    shape_only = op.name in UNINITIALIZED or is_random(op, on_host)
    actual = forward(op, on_device)
    assert_agree(actual, expected, shape_only)
    moves = op.name == "to" or "device" in on_device.kwargs
    if not moves and any(t.is_npu for t in tensors(on_device.input)):
        assert all(t.is_npu for t in tensors(actual)), "a result left the device"
    try:
        expected_gradients = backward(on_host, expected)
    except Exception:
        return 1
    assert_agree(backward(on_device, actual), expected_gradients, shape_only)
    return 1


def compare(op, limit, refused):
    """Returns the verdict, the number of samples compared, and the error. It adds to `refused`."""
    grad = op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu")
    compared, refusal, number = 0, None, -1
    torch.manual_seed(0)
    try:
        samples = op.sample_inputs("npu", torch.float32, requires_grad=grad)
        for number, sample in enumerate(itertools.islice(samples, limit)):
            for layout in (lambda s: s, noncontiguous):
                try:
                    on_host = host_sample(op, sample)
                    on_host = on_host if op.name in DENSE_ON_HOST else layout(on_host)
                    compared += compare_sample(op, layout(sample), on_host)
                except Exception as error:
                    if not rule_of(error):
                        raise
                    refusal = error
                    refused.add((op.full_name, "float32", rule_of(error), number))
    except Exception as error:
        if not rule_of(error):
            return "differs", compared, error
        refusal = error  # Making the next sample was refused, so the rest are not compared.
        refused.add((op.full_name, "float32", rule_of(error), number + 1))
    return "refused" if refusal else "agrees" if compared else "has no sample", compared, refusal


def to_device(value):
    return value.npu() if isinstance(value, torch.Tensor) else value


def refused_in(op, dtype, limit):
    """The samples are made on the CPU, so that only the call itself can be refused."""
    if getattr(torch, dtype) not in op.supported_dtypes("cpu"):
        return
    torch.manual_seed(0)
    samples = op.sample_inputs("cpu", getattr(torch, dtype))
    for number, sample in enumerate(itertools.islice(samples, limit)):
        try:
            forward(op, sample.transform(to_device))
        except Exception as error:
            if rule_of(error):
                yield op.full_name, dtype, rule_of(error), number


def changes(refused, ops, limits):
    """The lines by which the refused calls differ from those that are pinned."""
    names = {op.full_name for op in ops}
    pinned = {
        (name, dtype, rule, number)
        for name, dtype, rule, number in pins.read()
        if name in names and (limits[dtype] is None or number < limits[dtype])
    }
    return [
        *(f"newly refused: {line}" for line in pins.lines(refused - pinned)),
        *(f"no longer refused: {line}" for line in pins.lines(pinned - refused)),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="operators; all by default")
    parser.add_argument(
        "--samples", type=int, help="at most this many samples of each, and one in other dtypes"
    )
    parser.add_argument("--update", action="store_true", help="rewrite their lines of refused.txt")
    options = parser.parse_args()
    is_pinned_torch = torch.__version__.startswith(f"{pins.TORCH}.")
    if options.update and (options.samples or not is_pinned_torch):
        parser.error(f"--update needs all the samples, and torch {pins.TORCH}")
    faulthandler.enable()
    warnings.simplefilter("ignore")
    ops = [op for op in op_db if not options.names or op.full_name in options.names]
    limits = dict.fromkeys(OTHER_DTYPES, 1 if options.samples else OTHER_SAMPLES)
    limits["float32"] = options.samples
    verdicts, total, refused = collections.Counter(), 0, set()
    for op in ops:
        print(op.full_name, end=": ", flush=True)
        for dtype in OTHER_DTYPES if is_pinned_torch else ():
            refused.update(refused_in(op, dtype, limits[dtype]))
        if torch.float32 not in op.supported_dtypes("cpu"):
            print("takes no float32")
            continue
        verdict, compared, error = compare(op, options.samples, refused)
        if verdict == "differs" and op.full_name in EXCEPTIONS:
            verdict = "differs, as listed"
        reason = " ".join(f"({type(error).__name__}: {error})".split())[:300] if error else ""
        print(verdict, reason)
        verdicts[verdict] += 1
        total += compared
    print(f"{verdicts.total()} operators, {total} samples: {dict(verdicts)}")

    if options.update:
        others = {call for call in pins.read() if options.names and call[0] not in options.names}
        pins.write(refused | others)
    if not is_pinned_torch:
        print(f"The refused calls were not checked: they are pinned for torch {pins.TORCH}.")
    changed = changes(refused, ops, limits) if is_pinned_torch else []
    print(*changed, sep="\n")
    return 1 if verdicts["differs"] or changed or not total else 0


if __name__ == "__main__":
    # These rules give Ascend's results and not the CPU's. tests/engine/test_results.py checks them.
    with lifted(*(rule.id for rule in RESULTS if rule.effect == "differs")):
        sys.exit(main())
