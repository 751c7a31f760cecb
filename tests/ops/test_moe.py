import pytest
import torch
from low_bits import mx_factors, per_token, to_int8, unpack_int4
from op_checks import assert_agrees, call, check, rand, refused

EXPERTS = torch.tensor([[3, 0], [1, 3], [0, 4], [3, 1]], dtype=torch.int32)
FLAT = EXPERTS.flatten().tolist()
ORDER = sorted(range(8), key=FLAT.__getitem__)
PLACE = torch.tensor([ORDER.index(i) for i in range(8)], dtype=torch.int32)
TOKENS = [i // 2 for i in ORDER]
ROUTE = "npu_moe_init_routing_v2"


def test_gating_top_k_softmax():
    def formula(x, finished, k):
        values, experts = x.softmax(-1).topk(k)
        experts[1] = 6
        return values, experts, torch.tensor([[0, 3], [1, 4], [2, 5]])

    check("npu_moe_gating_top_k_softmax", formula, rand(3, 6), torch.tensor([0, 1, 0]).bool(), 2)
    refused(r"k should be in \[0, 6\]", "npu_moe_gating_top_k_softmax", rand(3, 6), None, 7)


@pytest.mark.parametrize(("norm_type", "select"), [(1, 1), (0, 0)])
def test_gating_top_k(norm_type, select):
    def formula(x, k, bias, **_):
        scores, rows = x.sigmoid() if norm_type else x.softmax(-1), []
        for row in (scores + bias).tolist():
            worth = [sum(sorted(row[4 * g : 4 * g + 4])[-1 - select :]) for g in range(4)]
            groups = sorted(range(4), key=worth.__getitem__)[-2:]
            rows.append(
                sorted((e for e in range(16) if e // 4 in groups), key=lambda e: -row[e])[:k]
            )
        y = scores.gather(1, torch.tensor(rows))
        return 2.5 * (y / y.sum(1, keepdim=True) if norm_type else y), torch.tensor(rows), scores

    options = {"bias": rand(16) / 9, "k_group": 2, "group_count": 4, "group_select_mode": select}
    options |= {"norm_type": norm_type, "routed_scaling_factor": 2.5, "opcheck": bool(select)}
    check("npu_moe_gating_top_k", formula, rand(9, 16, grad=bool(norm_type)), 3, **options)


def test_gating_by_hash():
    x, table = rand(2, 8), torch.tensor([[1, 2], [7, 0]])
    y, experts, _ = call(
        "npu_moe_gating_top_k", x, 2, input_ids=torch.tensor([1, 1]), tid2eid=table
    )
    assert_agrees((y, experts), (x.softmax(1)[:, [7, 0]], table[[1, 1]]))


@pytest.mark.parametrize("kept", [None, 5, -2])
def test_token_permute(kept):
    def formula(x, experts, kept):
        return x[TOKENS[:kept]], PLACE

    check(
        "npu_moe_token_permute", formula, rand(4, 3, grad=True), EXPERTS, kept, opcheck=kept is None
    )


@pytest.mark.parametrize("rows", [8, 5])
def test_token_unpermute(rows):
    def formula(y, place, probs):
        y = torch.cat((y, y.new_zeros(8 - rows, 3)))
        return torch.einsum("tkh,tk->th", y[place].view(4, 2, 3), probs)

    y, probs = rand(rows, 3, dtype=torch.bfloat16, grad=True), rand(4, 2, grad=True)
    check("npu_moe_token_unpermute", formula, y, PLACE, probs, opcheck=rows == 8)


def test_token_unpermute_without_probs():
    check("npu_moe_token_unpermute", lambda y, i: y[i], rand(8, 3, grad=True), PLACE, opcheck=False)
    refused("padded_mode", "npu_moe_token_unpermute", rand(8, 3), PLACE, None, True)


def test_token_permute_grad_first_version():
    def formula(x, grad, experts, place):
        return torch.zeros_like(x).index_add(0, torch.tensor(TOKENS), grad)

    check("npu_moe_token_permute_grad", formula, rand(4, 3), rand(8, 3), EXPERTS, PLACE)


def test_init_routing_and_expert_tokens():
    def formula(x, rows, experts, active):
        return x[TOKENS], PLACE.view(4, 2).T.flatten(), torch.tensor(sorted(FLAT))

    rows = torch.arange(8, dtype=torch.int32).view(2, 4).T.contiguous()
    experts = check("npu_moe_init_routing", formula, rand(4, 3), rows, EXPERTS, 4)[2].cpu()
    check("npu_moe_compute_expert_tokens", lambda *_: torch.tensor([2, 4, 4, 7, 8]), experts, 5)


@pytest.mark.parametrize(
    ("form", "counts"),
    [(0, [2, 2, 5]), (1, [2, 0, 3]), (2, [[1, 2], [3, 3], [0, 0], [0, 0], [0, 0]])],
)
def test_init_routing_v2_keeps_the_active_experts(form, counts):
    def formula(x, experts, scale, **_):
        mask = torch.arange(8) < 5
        tokens, places = [*TOKENS[2:7], 0, 0, 0], torch.tensor([2, -1, 0, 3, -1, -1, 4, 1])
        return x[tokens] * mask[:, None], places, torch.tensor(counts), scale[tokens] * mask

    options = {"expert_num": 5, "active_expert_range": [1, 4], "expert_tokens_num_type": form}
    check(ROUTE, formula, rand(4, 3), EXPERTS, scale=rand(4), **options, opcheck=form == 2)


def test_init_routing_v2_quantizes():
    x, smooth, one = rand(4, 8), rand(5, 8), torch.ones(1)
    y, order, _, scale = call(
        ROUTE, x, EXPERTS, scale=smooth, expert_num=5, quant_mode=1, row_idx_type=1
    )
    assert_agrees((y, scale), per_token(x.double()[TOKENS] * smooth[sorted(FLAT)]))
    assert order.tolist() == ORDER
    y = call(
        ROUTE, x, EXPERTS, scale=90 * one, offset=one, expert_num=5, quant_mode=0, active_num=3
    )[0]
    assert_agrees(y, to_int8(90 * x.double() + 1)[TOKENS[:3]])


def test_init_routing_v2_to_mx_and_back(chip_950):
    x = rand(4, 64)
    y, _, _, scale = call(ROUTE, x, EXPERTS, expert_num=5, quant_mode=3)
    assert_agrees(y.double() * mx_factors(scale.view(8, 1, 2), 64), x[TOKENS], 0.13)
    reverse = torch.arange(8, dtype=torch.int32).flip(0)[:, None]
    moved, _, _, scales = call(ROUTE, y, reverse, scale=scale.view(torch.uint8), expert_num=8)
    assert_agrees(
        (moved, scales), (y.double().flip(0), scale.view(torch.uint8).view(8, 1, 2).flip(0))
    )


def test_init_routing_v2_drops_and_pads():
    x = rand(4, 3)
    y, places, counts, _ = call(ROUTE, x, EXPERTS, expert_num=5, expert_capacity=2, drop_pad_mode=1)
    padded = torch.cat((x, torch.zeros(1, 3)))
    assert torch.equal(y, padded[torch.tensor([[0, 2], [1, 3], [4, 4], [0, 1], [2, 4]])])
    assert (places.tolist(), counts.tolist()) == ([6, 0, 2, 7, 1, 8, -1, 3], [2, 2, 0, 3, 1])


def test_init_routing_v2_of_no_tokens():
    y, _, counts, _ = call(
        ROUTE, rand(0, 3), EXPERTS[:0], scale=rand(0), expert_num=2, quant_mode=1
    )
    assert (y.shape, counts.tolist()) == ((0, 3), [0, 0])
    refused("DT_INT64", ROUTE, rand(4, 3), EXPERTS.long(), expert_num=5)


@pytest.mark.parametrize("mode", [0, 2])
def test_finalize_routing(mode):
    def formula(y, skip1, skip2, bias, scales, place, experts, mode):
        out = skip1 + skip2
        for t, k in ((t, k) for t in range(4) for k in range(2)):
            row = y[place[2 * t + k if mode else 4 * k + t]]
            out[t] += scales[t, k] * (row + bias[experts[t, k]])
        return out

    arguments = rand(8, 3), rand(4, 3), rand(4, 3), rand(5, 3), rand(4, 2), PLACE, EXPERTS, mode
    check("npu_moe_finalize_routing", formula, *arguments, opcheck=mode == 0)


def test_gating_top_k_softmax_v2_renormalizes():
    def formula(x, k, renorm):
        values, experts = x.topk(k)
        return values.softmax(-1), experts, torch.empty(0)

    check("npu_moe_gating_top_k_softmax_v2", formula, rand(2, 3, 6), k=2, renorm=1)


def test_init_routing_quant():
    def formula(x, experts, **_):
        y, scale = per_token(x[TOKENS])
        return y, PLACE, torch.tensor([2, 4, 4, 7, 8]), None, scale

    options = {"expert_num": 5, "expert_tokens_num_mode": 1}
    check("npu_moe_init_routing_quant", formula, rand(4, 8), EXPERTS, **options)


def test_histc_counts_integer_experts():
    counts = torch.histc(EXPERTS.to("npu"), bins=5, min=0, max=4)
    assert (counts.dtype, counts.tolist()) == (torch.int32, [2, 2, 0, 3, 1])


def test_init_routing_v2_to_int4():
    x = rand(4, 8)
    y, _, _, scale = call(ROUTE, x, EXPERTS, expert_num=5, quant_mode=13)
    assert_agrees((unpack_int4(y.view(torch.int32)), scale), per_token(x.double()[TOKENS], 7))


def test_unpermute_keeps_its_input_alive_only_for_probs():
    tokens = torch.ones(4, 8, device="npu", requires_grad=True)
    order = torch.arange(4, dtype=torch.int32, device="npu")
    for probs in (None, torch.ones(4, 1, device="npu")):
        result = torch.ops.npu.npu_moe_token_unpermute(tokens, order, probs)
        saved = result.grad_fn.saved_tensors
        assert any(tensor is tokens for tensor in saved) == (probs is not None)
