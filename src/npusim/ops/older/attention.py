"""Attention from before the fused kernels, and the steps around a softmax."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from npusim.hardware.errors import not_simulated
from npusim.ops import tracing
from npusim.ops.arguments import Arguments, OptionalTensor
from npusim.ops.limits import FLOATS, limit, precondition, require, require_dtype
from npusim.ops.registry import backward, op
from npusim.ops.rules import refused


class _Layer(Arguments):
    query: Tensor
    key: Tensor
    value: Tensor
    query_weight: Tensor
    key_weight: Tensor
    value_weight: Tensor
    out_proj_weight: Tensor
    query_bias: OptionalTensor
    key_bias: OptionalTensor
    value_bias: OptionalTensor
    out_proj_bias: OptionalTensor
    attn_mask: Tensor
    dropout_mask: OptionalTensor
    attn_head_num: int
    attn_dim_per_head: int
    src_len: int
    tgt_len: int
    dropout_prob: float
    softmax_use_float: bool


@op(
    composite=True,
    witness=refused(
        "*[ones(f16, $, 256)] * 3, *[ones(f16, 256, 256)] * 3, ones(f16, 1, 16, $, $), "
        "ones(f16, 256, 256), *[None] * 5, 16, 16, $, $, 0, True",
        8,
        16,
    ),
)
def npu_multi_head_attention(a: _Layer) -> tuple[Tensor, ...]:
    """The inputs are [batch * length, heads * width]. Only the first result has a gradient."""
    sizes = a.attn_head_num, a.attn_dim_per_head, a.src_len, a.tgt_len
    require(min(sizes) > 0, "MultiHeadAttention", "the sizes and lengths must be positive")
    # op-plugin's fake kernel looks at neither the sizes nor the mask.
    unchecked = tracing.wants_only_shapes(a.query)
    aligned = all(size % 16 == 0 for size in sizes)
    limit(aligned or unchecked, "MultiHeadAttention", "sizes must be multiples of 16")

    def heads(x: Tensor, length: int) -> Tensor:
        return x.view(-1, length, *sizes[:2]).transpose(1, 2).contiguous()

    q = heads(linear(a.query, a.query_weight, a.query_bias) * sizes[1] ** -0.5, a.tgt_len)
    k = heads(linear(a.key, a.key_weight, a.key_bias), a.src_len)
    v = heads(linear(a.value, a.value_weight, a.value_bias), a.src_len)
    scores = q @ k.mT + (0 if unchecked else a.attn_mask)
    scores = scores.softmax(-1, dtype=torch.float32 if a.softmax_use_float else None)
    if a.dropout_mask is None:
        kept, mask = torch.ops.npu._npu_dropout(scores.to(q.dtype), a.dropout_prob)
    else:
        kept, mask = torch.ops.npu.npu_dropout_do_mask(
            scores.to(q.dtype), a.dropout_mask, a.dropout_prob
        )
    context = (kept @ v).transpose(1, 2).reshape(a.query.shape[0], -1)
    saved = (each.detach() for each in (mask, q, k, v, scores, kept, context))
    return linear(context, a.out_proj_weight, a.out_proj_bias), *saved


class _Scores(Arguments):
    query_layer: Tensor
    key_layer: Tensor
    value_layer: Tensor
    attention_mask: Tensor
    scale: float
    keep_prob: float


@op(composite=True)
def npu_fused_attention_score_fwd(a: _Scores) -> tuple[Tensor, Tensor, Tensor]:
    """The inputs are [B, N, S, D], and the first result is [B * S, N * D]."""
    scores, mask = a.query_layer @ a.key_layer.mT * a.scale, a.attention_mask
    softmax = (scores + (mask.view(scores.shape) if mask.dim() == 1 else mask)).softmax(-1)
    kept, mask = torch.ops.npu._dropout_with_byte_mask(softmax, 1 - a.keep_prob)
    context = (kept @ a.value_layer).transpose(1, 2).flatten(2).flatten(0, 1)
    return context, softmax.detach(), mask.flatten()


@op(composite=True)
def npu_fused_attention_score(a: _Scores) -> Tensor:
    return npu_fused_attention_score_fwd(a)[0]


@op(no_effect={"inner_precision_mode": "it trades speed for precision"})
def npu_masked_softmax_with_rel_pos_bias(
    x: Tensor, atten_mask: Tensor | None, relative_pos_bias: Tensor, scale_value: float
) -> Tensor:
    """x is [B, W, N, S1, S2] or [B * W, N, S1, S2]. The mask is for each of the W windows."""
    precondition(x.dim() in (4, 5), "x must have 4 or 5 dims")
    scores = x.float() * scale_value + relative_pos_bias.reshape(x.shape[-3:])
    if atten_mask is not None:
        windows = atten_mask.reshape(-1, 1, *x.shape[-2:])
        scores = scores.reshape(-1, windows.shape[0], *x.shape[-3:]) + windows
    return scores.softmax(-1).reshape(x.shape).to(x.dtype)


@op()
def npu_attn_softmax_(input: Tensor) -> Tensor:
    return input.copy_(input.softmax(-1))


@op()
def npu_attn_softmax_backward_(input: Tensor, grad_output: Tensor, values: Tensor) -> Tensor:
    """Overwrites the softmax with the gradient of its scores, given that of `softmax @ values`."""
    grad = grad_output.float() @ values.float().mT
    return input.copy_(torch._softmax_backward_data(grad, input.float(), -1, torch.float32))


class _Parts(Arguments):
    prev_attn_out: Tensor
    prev_softmax_max: Tensor
    prev_softmax_sum: Tensor
    cur_attn_out: Tensor
    cur_softmax_max: Tensor
    cur_softmax_sum: Tensor
    input_layout: str
    input_softmax_layout: str


@op(no_effect={"actual_seq_qlen": "each token is merged on its own"})
def npu_ring_attention_update(a: _Parts) -> tuple[Tensor, Tensor, Tensor]:
    """Merges the attention over two parts of the keys. The statistics are repeated 8 times."""
    if a.input_layout not in ("SBH", "TND"):
        not_simulated(f"npu_ring_attention_update with input_layout={a.input_layout!r}")
    if a.input_softmax_layout not in ("", a.input_layout):
        not_simulated(f"npu_ring_attention_update with {a.input_softmax_layout=}")
    require_dtype("aclnnRingAttentionUpdate", FLOATS, prev_attn_out=a.prev_attn_out)
    peak = torch.maximum(a.prev_softmax_max, a.cur_softmax_max)
    earlier = a.prev_softmax_sum * (a.prev_softmax_max - peak).exp()
    total = earlier + a.cur_softmax_sum * (a.cur_softmax_max - peak).exp()
    share = (earlier / total)[..., :1]
    share = share.permute(2, 0, 1, 3) if a.input_layout == "SBH" else share
    new, old = (x.float().reshape(*share.shape[:-1], -1) for x in (a.cur_attn_out, a.prev_attn_out))
    return new.lerp(old, share).view(a.prev_attn_out.shape).to(a.prev_attn_out.dtype), peak, total


@op()
def npu_softmax_cross_entropy_with_logits(input: Tensor, labels: Tensor) -> Tensor:
    precondition(input.dim() == 2, "the logits must have 2 dims")
    return -(input.float().log_softmax(1) * labels).sum(1).to(input.dtype)


@op()
def npu_softmax_cross_entropy_with_logits_backward(
    grad: Tensor, input: Tensor, labels: Tensor
) -> Tensor:
    """As in TensorFlow, this is the true gradient only if each row of labels adds up to 1."""
    return ((input.float().softmax(1) - labels) * grad[..., None]).to(input.dtype)


@backward("npu_softmax_cross_entropy_with_logits")
def _(grad0: Tensor, input: Tensor, labels: Tensor) -> dict[str, Any]:
    derive = torch.ops.npu.npu_softmax_cross_entropy_with_logits_backward
    return {"input": derive(grad0, input, labels)}
