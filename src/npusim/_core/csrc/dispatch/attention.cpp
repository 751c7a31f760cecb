// scaled_dot_product_attention. Ascend replaces all of it, and chooses between its fused kernel and
// PyTorch's plain formula, whose scores take far more memory.
// Source: op-plugin:op_plugin/ops/opapi/ScaledDotProductAttentionKernelNpuOpApi.cpp
#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_cpu_dispatch.h>
#include <ATen/ops/_scaled_dot_product_attention_math.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/scaled_dot_product_attention_native.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include "dispatch/kernels.h"
#include "dispatch/task.h"

namespace npusim {

namespace {

using at::Tensor;
using Mask = std::optional<Tensor>;
using Tensors = std::vector<Tensor>;

constexpr int64_t kMostHeads = 2048;
constexpr int64_t kWidestHead = 512;
constexpr int64_t kWidestCompatibleHead = 256;
constexpr int64_t kCausalMaskSide = 2048;
constexpr int64_t kStatisticLanes = 8;

// The mask that is added to the scores. `hidden` is true where a key is left out.
Tensor additive_mask(const Tensor& hidden, at::ScalarType dtype) {
  return at::zeros_like(hidden, dtype).masked_fill_(hidden, -INFINITY);
}

struct Attention {
  Tensor query, key, value;
  Mask mask;
  double dropout;
  bool causal;
  std::optional<double> scale;

  Mask mask_to_add() const {
    const bool selects = mask && mask->scalar_type() == at::kBool;
    return selects ? additive_mask(mask->logical_not(), query.scalar_type()) : mask;
  }

  Tensor by_formula(bool grouped) const {
    return std::get<0>(at::_scaled_dot_product_attention_math(
        query, key, value, mask_to_add(), dropout, causal, std::nullopt, scale, grouped));
  }

  Tensor as_on_cpu(bool grouped) const {
    return at::native::scaled_dot_product_attention(
        query, key, value, mask, dropout, causal, scale, grouped);
  }

  template <class Test>
  bool any_operand(const Test& test) const {
    return test(query) || test(key) || test(value);
  }

  // PyTorch raises the same error as Ascend for the others, or a rule has been lifted.
  bool is_valid() const {
    const auto differs = [&](const Tensor& x) {
      return x.dtype() != query.dtype() || x.device() != query.device() || x.dim() < 2;
    };
    return !any_operand(differs) && !(mask && causal) &&
           (!mask || mask->dtype() == at::kBool || mask->dtype() == query.dtype());
  }

  // Why Ascend takes the plain formula, or null. ops/attention/sdpa.py has the words.
  const char* obstacle() const {
    static const bool chip_has_kernel = notify("has_fused_attention");
    const auto type = query.scalar_type();
    const auto& context = at::globalContext();
    if (!chip_has_kernel) {
      return "chip";
    }
    if (type != at::kHalf && type != at::kBFloat16 && type != at::kFloat) {
      return "dtype";
    }
    if (any_operand([](const Tensor& x) { return x.dim() != 4; })) {
      return "rank";
    }
    if (mask && mask->scalar_type() != at::kBool) {
      return "mask";
    }
    if (type == at::kFloat && any_operand([](const Tensor& x) { return x.sym_size(3) % 4 != 0; })) {
      return "alignment";
    }
    const c10::SymInt heads = query.sym_size(1), key_heads = key.sym_size(1);
    if (heads > kMostHeads || key_heads == 0 || heads == 0 || heads % key_heads != 0) {
      return "heads";
    }
    if (query.sym_size(3) > kWidestHead) {
      return "width";
    }
    const auto is_wide = [](const Tensor& x) { return x.sym_size(3) > kWidestCompatibleHead; };
    const bool wants_formula = context.userEnabledMathSDP() && !context.userEnabledFlashSDP();
    return (wants_formula || any_operand(is_wide)) && notify("compatible_impl") ? "compatible"
                                                                                : nullptr;
  }

  c10::SymDimVector score_sizes() const {
    return {query.sym_size(0), query.sym_size(1), query.sym_size(2), key.sym_size(2)};
  }

  bool mask_broadcasts() const {
    const auto sizes = score_sizes();
    return mask->dim() >= 2 && at::is_expandable_to(mask->sym_sizes(), c10::SymIntArrayRef(sizes));
  }

  // Whether the CPU's own fused kernel can compute it, and no limit of Ascend's applies.
  bool is_ordinary() const {
    return dropout == 0 && key.sym_sizes() == value.sym_sizes() &&
           query.sym_size(0) == key.sym_size(0) && query.sym_size(3) == key.sym_size(3) &&
           (!mask || (mask->device() == query.device() && mask_broadcasts()));
  }

  // The kernel takes only some shapes of mask, so any other is expanded to all the scores.
  Mask mask_for_kernel() const {
    if (!mask || !mask_broadcasts()) {
      return mask;
    }
    const auto all = score_sizes();
    const auto given = mask->sym_sizes();
    const bool whole = given[given.size() - 2] == all[2] && given.back() == all[3];
    const bool taken =
        given.size() == 2 || (given.size() == 4 && (given[0] == all[0] || given[1] == 1));
    return whole && taken ? mask : mask->expand_symint(all);
  }
};

// An operand as the CPU's kernel needs it: each head of the query has its own keys.
Tensor for_host(Tensor x, int64_t heads, at::ScalarType dtype) {
  x = x.stride(-1) == 1 ? x.to(dtype) : x.to(dtype).contiguous();
  return x.size(1) == heads ? x : x.repeat_interleave(heads / x.size(1), 1);
}

// The ordinary call of npu_fusion_attention. It allocates and saves the same tensors as that
// operator does, but runs no Python, which would double the time of a small model's step.
struct NpuFusionAttention : torch::autograd::Function<NpuFusionAttention> {
  static Tensor allocate(const Tensor& like, c10::IntArrayRef sizes, at::ScalarType dtype) {
    return new_tensor(current_stream(like.get_device()), sizes, {}, scalarTypeToTypeMeta(dtype));
  }

  struct Named {
    const char* name;
    Plan* plan = find_plan(name); // Null in a release that lacks the operator.
  };

  // The tensors are the inputs, then the results, and last the mask, if there is one.
  static void run(Named op, Tensors tensors, size_t inputs, Mask mask, HostFunction kernel) {
    std::vector<Use> uses(tensors.size());
    std::for_each(
        uses.begin() + inputs, uses.end(), [](Use& use) { use.role = Role::Overwritten; });
    if (mask) {
      tensors.push_back(*mask);
      uses.emplace_back();
    }
    std::for_each(tensors.begin(), tensors.end(), require_safe);
    if (op.plan) {
      op.plan->calls.fetch_add(1, std::memory_order_relaxed);
    }
    Stream& stream = current_stream(tensors[0].get_device());
    launch_function(op.name, std::move(kernel), tensors, uses, stream);
  }

  // `hidden` is the mask that the hardware's kernel gets. For a causal call it holds no values.
  static Tensors compute(const Attention& call, const Mask& hidden) {
    const Tensor& query = call.query;
    const std::array lanes{query.size(0), query.size(1), query.size(2), kStatisticLanes};
    const Tensor result = allocate(query, query.sizes(), query.scalar_type());
    const Tensor greatest = allocate(query, lanes, at::kFloat);
    const Tensor total = allocate(query, lanes, at::kFloat);
    const auto kernel = [causal = call.causal, scale = call.scale](const Tensors& x) {
      const auto type = x[0].scalar_type();
      const bool slow =
          type == at::kHalf || (type == at::kBFloat16 && settings.host_lacks_bfloat16);
      const auto dtype = slow && x[0].size(2) > 1 ? at::kFloat : type;
      const auto operand = [&](size_t index) { return for_host(x[index], x[0].size(1), dtype); };
      const Mask mask = x.size() > 5 ? Mask(additive_mask(x[5], dtype)) : std::nullopt;
      const auto [mixed, logs] = at::_scaled_dot_product_flash_attention_for_cpu(
          operand(0), operand(1), operand(2), 0, causal, mask, scale);
      copy_on_host(x[3], mixed);
      x[4].select(3, 0).copy_(logs);
    };
    const Tensors tensors{query, call.key, call.value, result, greatest};
    static const Named op{"npu::npu_fusion_attention_v3"};
    run(op, tensors, 3, call.causal ? std::nullopt : hidden, kernel);
    return {result, greatest, total};
  }

  static Tensor forward(
      torch::autograd::AutogradContext* context,
      const Tensor& query,
      const Tensor& key,
      const Tensor& value,
      const Mask& hidden,
      bool causal,
      std::optional<double> scale) {
    const Tensors results = compute({query, key, value, std::nullopt, 0, causal, scale}, hidden);
    context->save_for_backward(
        {query, key, value, results[0], results[1], results[2], hidden.value_or(Tensor())});
    context->saved_data["causal"] = causal;
    context->saved_data["scale"] = scale;
    return results[0];
  }

  // The kernel's gradient has no derivative of its own, so the formula serves for that.
  static Tensors differentiable_gradients(const Attention& call, const Tensor& incoming) {
    Attention apart = call; // The same tensor may be given more than once.
    for (Tensor* x : {&apart.query, &apart.key, &apart.value}) {
      *x = x->requires_grad() ? x->alias() : x->detach().requires_grad_();
    }
    return torch::autograd::grad(
        {apart.by_formula(true)}, {apart.query, apart.key, apart.value}, {incoming}, true, true);
  }

  static Tensors backward(torch::autograd::AutogradContext* context, Tensors incoming) {
    const Tensors saved = context->get_saved_variables();
    const bool causal = context->saved_data["causal"].toBool();
    const auto scale = context->saved_data["scale"].toOptional<double>();
    const Mask hidden = saved[6].defined() && !causal ? Mask(saved[6]) : std::nullopt;
    Tensors gradients;
    if (at::GradMode::is_enabled() || at::isTensorSubclassLike(incoming[0])) {
      const at::AutoGradMode recording(true);
      const Mask mask = hidden ? Mask(hidden->logical_not()) : std::nullopt;
      gradients = differentiable_gradients(
          {saved[0], saved[1], saved[2], mask, 0, causal, scale}, incoming[0]);
    } else {
      Tensors tensors{saved[0], saved[1], saved[2], saved[3], saved[4], incoming[0]};
      for (size_t index = 0; index < 3; ++index) {
        gradients.push_back(allocate(saved[0], saved[index].sizes(), saved[0].scalar_type()));
        tensors.push_back(gradients.back());
      }
      static const Named op{"npu::npu_fusion_attention_grad_v3"};
      run(op, tensors, 6, hidden, [=](const Tensors& x) {
        const int64_t heads = x[0].size(1);
        const auto wide = [&](size_t index) { return for_host(x[index], heads, at::kFloat); };
        const Mask mask = x.size() > 9 ? Mask(additive_mask(x[9], at::kFloat)) : std::nullopt;
        const auto [dq, dk, dv] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
            wide(5), wide(0), wide(1), wide(2), wide(3), x[4].select(3, 0), 0, causal, mask, scale);
        const auto store = [&](const Tensor& target, const Tensor& found) {
          const int64_t groups = target.size(1);
          copy_on_host(target, groups == heads ? found : found.unflatten(1, {groups, -1}).sum(2));
        };
        store(x[6], dq);
        store(x[7], dk);
        store(x[8], dv);
      });
    }
    gradients.resize(6);
    return gradients;
  }

  static Tensor call(const Attention& call) {
    Mask hidden = call.mask_for_kernel();
    if (call.causal) { // Ascend cuts a triangle from a square of ones, in every call.
      const Tensor ones = allocate(call.query, {kCausalMaskSide, kCausalMaskSide}, at::kBool);
      hidden = allocate(call.query, ones.sizes(), at::kBool);
    } else if (hidden) {
      hidden = hidden->logical_not();
    }
    if (at::GradMode::is_enabled() && call.any_operand(std::mem_fn(&Tensor::requires_grad))) {
      return apply(call.query, call.key, call.value, hidden, call.causal, call.scale);
    }
    return compute(call, hidden)[0];
  }
};

// Whether something must see each operator: a tracer, a transform, or a tensor's own class.
bool is_wrapped(const Tensor& x) {
  constexpr c10::DispatchKeySet kWrappers{
      c10::DispatchKey::Python,
      c10::DispatchKey::Functionalize,
      c10::DispatchKey::FuncTorchBatched,
      c10::DispatchKey::FuncTorchGradWrapper,
      c10::DispatchKey::Batched,
      c10::DispatchKey::ZeroTensor};
  return x.key_set().has_any(kWrappers) || x._fw_grad(0).defined();
}

// PyTorch's transforms, compilers and DTensor know the CPU's fused operator, and not Ascend's.
Tensor attend_in_aten(const Attention& call) {
  const auto& context = at::globalContext();
  if (!call.is_ordinary() || (context.userEnabledMathSDP() && !context.userEnabledFlashSDP())) {
    return call.by_formula(true);
  }
  const auto operand = [&](const Tensor& x) {
    const c10::SymInt repeats = call.query.sym_size(1) / x.sym_size(1);
    const Tensor each = repeats == 1 ? x : x.repeat_interleave_symint(repeats, 1);
    return each.sym_stride(3) == 1 ? each : each.contiguous();
  };
  Mask mask = call.mask_to_add();
  mask = mask && mask->dim() == 3 ? mask->unsqueeze(0) : mask;
  return std::get<0>(at::_scaled_dot_product_flash_attention_for_cpu(
      operand(call.query),
      operand(call.key),
      operand(call.value),
      0,
      call.causal,
      mask,
      call.scale));
}

Tensor attend(
    const Tensor& query,
    const Tensor& key,
    const Tensor& value,
    const Mask& mask,
    double dropout,
    bool causal,
    std::optional<double> scale,
    bool grouped) {
  const Attention call{
      query, key, value, mask && mask->defined() ? mask : std::nullopt, dropout, causal, scale};
  if (!call.is_valid() || call.any_operand([](const Tensor& x) { return x.sym_numel() == 0; })) {
    return call.as_on_cpu(grouped);
  }
  if (const char* obstacle = call.obstacle()) {
    const bool holds = notify("plain_attention", {obstacle, query, key});
    return holds ? call.by_formula(grouped) : call.as_on_cpu(grouped);
  }
  const bool wrapped = call.any_operand(is_wrapped) || (call.mask && is_wrapped(*call.mask));
  const bool has_mode = c10::impl::dispatch_mode_enabled();
  if (call.is_ordinary() ? wrapped || has_mode : wrapped && !has_mode) {
    return attend_in_aten(call);
  }
  if (call.is_ordinary()) {
    return NpuFusionAttention::call(call);
  }
  const Tensor result = ask_for_tensor(
      "fused_attention", {query, key, value, call.mask_for_kernel(), dropout, causal, scale});
  return result.defined() ? result : call.as_on_cpu(grouped);
}

// Looks only at sizes and types, so it serves fake tensors too.
int64_t choose_attention(
    const Tensor& query,
    const Tensor& key,
    const Tensor& value,
    const Mask& mask,
    double dropout,
    bool causal,
    std::optional<double> scale,
    bool grouped) {
  return at::cpu::_fused_sdp_choice(query, key, value, mask, dropout, causal, scale, grouped);
}

} // namespace

void register_attention() {
  // Its rules put a guard in front, which calls this.
  install_kernel(
      "aten::scaled_dot_product_attention", kOwnKernelKey, torch::CppFunction(TORCH_FN(attend)));
  install_own_kernel("aten::_fused_sdp_choice", TORCH_FN(choose_attention));
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&choose_attention);
}

} // namespace npusim
