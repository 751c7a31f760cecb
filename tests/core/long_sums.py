"""Calls in which thousands of terms add up to one element, forward or backward.

Each entry is a function and its inputs. A tuple is the shape of a floating-point input.
"""

import torch
import torch.nn.functional as F

N = 3000
ZEROS = torch.zeros(N, dtype=torch.long)
COLUMNS = ZEROS[:, None].expand(N, 4)
START = torch.tensor([0])


def _norm_statistics(x):
    return x.new_zeros(x.shape[1]), x.new_ones(x.shape[1])


def log_scan(x):
    """Before torch 2.9, its derivative does not exist for float16 on any device."""
    has_derivative = x.dtype != torch.float16 or torch.__version__ >= "2.9"
    return (x if has_derivative else x.detach()).logcumsumexp(0)


LONG_SUMS = {
    "sum": (lambda x: x.sum(0) + x.nansum(0) + x.mean(0) + x.nanmean(0) + x.sum(), (N, 4)),
    "moments": (lambda x: x.var(0) + x.std(0) + torch.var_mean(x, 0)[1], (N, 4)),
    "prod": (lambda x: (x / N + 1).prod(0) + (x / 8 + 0.875).cumprod(0), (N, 4)),
    "scans": (lambda x: x.cumsum(0) + log_scan(x) + x.cummax(0)[0], (N, 4)),
    "norms": (lambda x: sum(x.norm(p, 0) + x.norm(p) for p in (0, 1, 2, 3)), (N, 4)),
    "dist": (
        lambda x, y: torch.dist(x, y) + torch.cdist(x, y) + x.renorm(1, 0, 2).sum(),
        (2, N),
        (2, N),
    ),
    "logsumexp": (lambda x: x.logsumexp(0) + x.softmax(0) + x.log_softmax(0), (N, 4)),
    "last softmax": (lambda x: x.softmax(-1) + x.log_softmax(-1), (2, N)),
    "mm": (lambda x, y: x @ y + torch.addmm(x[:, :3], x, y), (3, N), (N, 3)),
    "transposed mm": (
        lambda x, y: x.t() @ y + (y.t() @ x) + x.t() @ y.t().contiguous().t(),
        (N, 3),
        (N, 3),
    ),
    "tall mm": (lambda x, y: x @ y, (N, 3), (3, 3)),
    "mv": (
        lambda x, y: x @ y + x.t().contiguous().t() @ y + torch.addmv(y[:3], x, y),
        (3, N),
        (N,),
    ),
    "dot": (lambda x, y: x @ y + torch.vdot(x, y) + x[::2] @ y[::2], (N,), (N,)),
    "bmm": (lambda x, y: x @ y + torch.baddbmm(x[..., :1], x, y), (2, 1, N), (2, N, 1)),
    "addbmm": (torch.addbmm, (2, 2), (N, 2, 1), (N, 1, 2)),
    "bilinear": (F.bilinear, (N, 2), (N, 2), (2, 2, 2), (2,)),
    "conv1d": (F.conv1d, (N, 2, 3), (2, 2, 3), (2,)),
    "conv2d": (F.conv2d, (N, 2, 3, 3), (2, 2, 3, 3), (2,)),
    "deep conv2d": (F.conv2d, (1, N, 3, 3), (2, N, 3, 3), (2,)),
    "dilated conv2d": (lambda *a: F.conv2d(*a, dilation=2), (N, 2, 3, 3), (2, 2, 2, 2), (2,)),
    "conv3d": (F.conv3d, (N, 1, 2, 2, 2), (2, 1, 2, 2, 2), (2,)),
    "transposed conv2d": (F.conv_transpose2d, (2, 1, 40, 40), (1, 1, 40, 40), (1,)),
    "conv_tbc": (torch.conv_tbc, (N, 1, 1), (N - 8, 1, 1), (1,)),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (8,), w, b), (N, 8), (8,), (8,)),
    "wide layer_norm": (lambda x, w, b: F.layer_norm(x, (N,), w, b), (2, N), (N,), (N,)),
    "mixed layer_norm": (
        lambda x, w, b: F.layer_norm(x, (8,), w.float(), b.float()),
        (N, 8),
        (8,),
        (8,),
    ),
    "rms_norm": (lambda x, w: F.rms_norm(x, (8,), w), (N, 8), (8,)),
    "group_norm": (lambda x, w, b: F.group_norm(x, 2, w, b), (N, 4, 3), (4,), (4,)),
    "wide group_norm": (lambda x, w, b: F.group_norm(x, 2, w, b), (2, 4, N), (4,), (4,)),
    "batch_norm": (
        lambda x, w, b: F.batch_norm(x, *_norm_statistics(x), w, b, True),
        (N, 4),
        (4,),
        (4,),
    ),
    "strided batch_norm": (
        lambda x, w, b: F.batch_norm(x[..., ::2], None, None, w, b, True),
        (N, 4, 4),
        (4,),
        (4,),
    ),
    "eval batch_norm": (
        lambda x, w, b: F.batch_norm(x, *_norm_statistics(x), w, b),
        (N, 4, 2),
        (4,),
        (4,),
    ),
    "weight_norm": (
        lambda v, g: (
            torch._weight_norm(v, g) + torch._weight_norm(v.t().contiguous(), g.t(), 1).t()
        ),
        (2, N),
        (2, 1),
    ),
    "prelu": (F.prelu, (N, 4), (4,)),
    "embedding": (F.embedding, ZEROS, (2, 4)),
    "embedding_bag": (
        lambda i, w, o: sum(F.embedding_bag(i, w, o, mode=m) for m in ("sum", "mean")),
        ZEROS,
        (2, 4),
        START,
    ),
    "strided embedding_bag": (
        lambda i, w, o: F.embedding_bag(i, w.t(), o, mode="sum", padding_idx=1),
        ZEROS,
        (4, 2),
        START,
    ),
    "weighted embedding_bag": (
        lambda i, w, o, p: F.embedding_bag(i, w, o, mode="sum", per_sample_weights=p),
        ZEROS,
        (2, 4),
        START,
        (N,),
    ),
    "max embedding_bag": (lambda i, w: F.embedding_bag(i[:, None], w, mode="max"), ZEROS, (2, 4)),
    "index": (lambda x, i: x[i] + x.index_select(0, i) + x.take(i)[:, None], (2, 4), ZEROS),
    "gather": (lambda x, i: x.gather(0, i), (2, 4), COLUMNS),
    "index_add": (
        lambda x, i, s: x.index_add(0, i, s) + x.clone().index_add_(0, i, s),
        (2, 4),
        ZEROS,
        (N, 4),
    ),
    "index_put": (
        lambda x, i, s: x.index_put((i,), s, True) + x.put(i, s[:, 0], True),
        (2, 4),
        ZEROS,
        (N, 4),
    ),
    "index_reduce": (lambda x, i, s: x.index_reduce(0, i, s, "mean"), (2, 4), ZEROS, (N, 4)),
    "scatter_add": (
        lambda x, i, s: x.scatter_add(0, i, s) + x.clone().scatter_add_(0, i, s),
        (2, 4),
        COLUMNS,
        (N, 4),
    ),
    "scatter": (
        lambda x, i, s: (
            x.detach().scatter(0, i, s.detach(), reduce="add")
            + x.detach().scatter(0, i, 1, reduce="add")
        ),
        (2, 4),
        COLUMNS,
        (N, 4),
    ),
    "scatter_reduce": (
        lambda x, i, s: sum(x.scatter_reduce(0, i, s, r) for r in ("sum", "mean")),
        (2, 4),
        COLUMNS,
        (N, 4),
    ),
    "segment_reduce": (
        lambda x, n: torch.segment_reduce(x, "sum", lengths=n),
        (N, 2),
        torch.tensor([N]),
    ),
    "repeat": (lambda x: x.repeat(N) + x.repeat_interleave(N) + x.expand(N), (1,)),
    "unfold": (lambda x: x.unfold(0, 600, 1), (1200,)),
    "fold": (lambda x: F.fold(F.unfold(x, 24), 48, 24), (1, 1, 48, 48)),
    "avg_pool": (lambda x: F.avg_pool2d(x, 30, 1), (1, 1, 60, 60)),
    "avg_pool3d": (lambda x: F.avg_pool3d(x, 9, 1), (1, 1, 18, 18, 18)),
    "adaptive_avg_pool": (lambda x: F.adaptive_avg_pool2d(x, 2), (1, 2, 90, 90)),
    "growing adaptive_avg_pool": (lambda x: F.adaptive_avg_pool2d(x, 90), (1, 2, 2, 2)),
    "adaptive_avg_pool3d": (
        lambda x: F.adaptive_avg_pool3d(F.adaptive_avg_pool3d(x, 2), 24),
        (1, 1, 24, 24, 24),
    ),
    "max_pool": (lambda x: F.max_pool2d(x, 30, 1), (1, 1, 60, 60)),
    "max_pool3d": (lambda x: F.max_pool3d(x, 8, 1), (1, 1, 16, 16, 16)),
    "adaptive_max_pool": (lambda x: F.adaptive_max_pool2d(x, 60), (1, 1, 2, 2)),
    "adaptive_max_pool3d": (lambda x: F.adaptive_max_pool3d(x, 16), (1, 1, 2, 2, 2)),
    "fractional_max_pool": (lambda x: F.fractional_max_pool2d(x, 30, 30), (1, 1, 60, 60)),
    "fractional_max_pool3d": (lambda x: F.fractional_max_pool3d(x, 8, 8), (1, 1, 16, 16, 16)),
    "grid_sample": (
        lambda x, g: F.grid_sample(x, g - 1, align_corners=True),
        (1, 1, 2, 2),
        (1, 50, 50, 2),
    ),
    "grid_sample 3d": (
        lambda x, g: F.grid_sample(x, g - 1, align_corners=True),
        (1, 1, 2, 2, 2),
        (1, 14, 14, 14, 3),
    ),
    "attention": (F.scaled_dot_product_attention, (1, 1, N, 8), (1, 1, 4, 8), (1, 1, 4, 8)),
    "long attention": (F.scaled_dot_product_attention, (1, 1, 4, 8), (1, 1, N, 8), (1, 1, N, 8)),
    "nll_loss": (
        lambda x, t, w: F.nll_loss(x, t, w.detach()) + F.cross_entropy(x, t),
        (N, 4),
        ZEROS,
        (4,),
    ),
    "nll_loss2d": (lambda x, t: F.nll_loss(x, t.view(1, 30, -1)), (1, 4, 30, N // 30), ZEROS),
    "multi_margin": (lambda x, t: F.multilabel_margin_loss(x, t), (N, 4), COLUMNS),
}
for _loss in (
    F.mse_loss,
    F.l1_loss,
    F.smooth_l1_loss,
    F.huber_loss,
    F.soft_margin_loss,
    F.binary_cross_entropy,
    F.binary_cross_entropy_with_logits,
):
    LONG_SUMS[_loss.__name__] = (lambda x, y, f=_loss: f(x / 2, y.detach() / 2), (N,), (N,))
for _rank in (1, 2, 3):
    _size, _shape = (N, 60, 16)[_rank - 1], (1, 1, *[2] * _rank)
    LONG_SUMS[f"replicate {_rank}d"] = (
        lambda x, p=[_size // 2] * 2 * _rank: F.pad(x, p, "replicate"),
        _shape,
    )
    LONG_SUMS[f"reflect {_rank}d"] = (lambda x, p=[1] * 2 * _rank: F.pad(x, p, "reflect"), _shape)
    for _mode in (
        "nearest",
        "nearest-exact",
        ("linear", "bilinear", "trilinear")[_rank - 1],
        *["bicubic"] * (_rank == 2),
    ):
        LONG_SUMS[f"{_mode} {_rank}d"] = (
            lambda x, s=_size, m=_mode: F.interpolate(x, s, mode=m),
            _shape,
        )
