#include "dispatch/small_work.h"

#include <cfloat>
#include <cstring>

#include "check/checker.h"
#include "dispatch/kernels.h"
#include "memory/host.h"

namespace npusim {

namespace {

// From this many elements the CPU's kernels use several threads.
constexpr int64_t kSmallBelow = 32768;
constexpr size_t kShortestRow = 32; // In bytes.

// Whether its bytes are its values.
bool is_small_and_plain(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kOthers{
      c10::DispatchKey::Conjugate, c10::DispatchKey::Negative, c10::DispatchKey::ZeroTensor};
  return !tensor.key_set().has_any(kOthers) && is_plain(tensor) && 0 < tensor.numel() &&
         tensor.numel() < kSmallBelow;
}

bool overlap(const at::Tensor& a, const at::Tensor& b) {
  const Span first = Region(*a.unsafeGetTensorImpl()).span();
  const Span second = Region(*b.unsafeGetTensorImpl()).span();
  return first.lo < second.hi && second.lo < first.hi;
}

struct Repeat {
  int64_t count, to_stride, from_stride; // The strides are in bytes.
};

void copy_rows(char* to, const char* from, size_t row, c10::ArrayRef<Repeat> repeats) {
  const auto [count, to_stride, from_stride] = repeats.back();
  for (int64_t index = 0; index < count; ++index, to += to_stride, from += from_stride) {
    if (repeats.size() > 1) {
      copy_rows(to, from, row, repeats.slice(0, repeats.size() - 1));
    } else {
      std::memcpy(to, from, row);
    }
  }
}

using Lanes = float __attribute__((vector_size(16), aligned(4), may_alias));
constexpr int64_t kLanes = sizeof(Lanes) / sizeof(float);

// `formula` gets a function that reads an operand: several elements at once, or one.
template <class Formula>
void fill_with_formula(float* result, int64_t count, const Formula formula) {
  int64_t at = 0;
#pragma GCC unroll 4
  for (; at + kLanes <= count; at += kLanes) {
    *reinterpret_cast<Lanes*>(result + at) =
        formula([at](const float* each) { return *reinterpret_cast<const Lanes*>(each + at); });
  }
  for (; at < count; ++at) {
    result[at] = formula([at](const float* each) { return each[at]; });
  }
}

struct Floats {
  const float *self, *second, *third; // Null if the call has fewer tensors.
  float number;
};

template <class Operation>
void combine(float* result, int64_t count, Floats in) {
  if (in.second) {
    fill_with_formula(
        result, count, [in](auto of) { return Operation()(of(in.self), of(in.second)); });
  } else {
    fill_with_formula(result, count, [in](auto of) { return Operation()(of(in.self), in.number); });
  }
}

void add_quotient(float* result, int64_t count, Floats in) {
  fill_with_formula(result, count, [in](auto of) {
    return of(in.self) + in.number * of(in.second) / of(in.third);
  });
}

// None adds to a product, since a compiler may or may not round between the two.
constexpr std::tuple<const char*, const char*, decltype(&add_quotient)> kArithmetic[]{
    {"add", ".Tensor", combine<std::plus<>>},
    {"sub", ".Tensor", combine<std::minus<>>},
    {"mul", ".Tensor", combine<std::multiplies<>>},
    {"div", ".Tensor", combine<std::divides<>>},
    {"addcdiv", "", add_quotient}};

bool is_row_of_floats(const at::Tensor& tensor) {
  return tensor.is_privateuseone() && is_small_and_plain(tensor) &&
         tensor.scalar_type() == at::kFloat && tensor.is_contiguous();
}

// Python passes a number as a tensor of float64 or int64, which the CPU's kernel converts first.
std::optional<float> number_in(const at::Tensor& tensor) {
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number() && is_small_and_plain(tensor)) {
    if (tensor.scalar_type() == at::kDouble) {
      return *static_cast<const double*>(tensor.const_data_ptr());
    }
    if (tensor.scalar_type() == at::kLong) {
      return *static_cast<const int64_t*>(tensor.const_data_ptr());
    }
  }
  return std::nullopt;
}

// The call's number, if it is one that the loops take.
std::optional<float> number_of_call(c10::ArrayRef<c10::IValue> arguments, size_t tensors) {
  const c10::IValue& last = arguments.back();
  if (tensors == 3) {
    const bool fits = last.isDouble() && std::abs(last.toDouble()) <= FLT_MAX;
    return fits ? std::optional<float>(last.toDouble()) : std::nullopt;
  }
  const bool alpha_is_one = last.isTensor() || (last.isInt() && last.toInt() == 1);
  return !alpha_is_one ? std::nullopt : tensors == 2 ? 1 : number_in(arguments[1].toTensor());
}

} // namespace

bool copy_small(const at::Tensor& destination, const at::Tensor& source) {
  // The CPU's kernel turns each byte of a bool into 0 or 1.
  if (!is_small_and_plain(destination) || !is_small_and_plain(source) ||
      destination.dtype() != source.dtype() || source.scalar_type() == at::kBool ||
      destination.sizes() != source.sizes() || !destination.is_non_overlapping_and_dense() ||
      overlap(destination, source)) {
    return false;
  }
  const int64_t item = source.itemsize();
  int64_t row = item;
  c10::SmallVector<Repeat, 4> repeats;
  for (int64_t dim = source.dim() - 1; dim >= 0; --dim) {
    const Repeat repeat{
        source.sizes()[dim], destination.strides()[dim] * item, source.strides()[dim] * item};
    if (repeat.count == 1 || (repeat.to_stride == row && repeat.from_stride == row)) {
      row *= repeat.count;
    } else {
      repeats.push_back(repeat);
    }
  }
  if (repeats.empty()) {
    repeats.push_back({1});
  } else if (row < kShortestRow) {
    return false;
  }
  const auto* from = static_cast<const char*>(source.const_data_ptr());
  copy_rows(static_cast<char*>(destination.mutable_data_ptr()), from, row, repeats);
  return true;
}

bool compute_small(const Plan& plan, Stack& stack, Stream& stream, const Step& step) {
  const auto arguments = torch::jit::last(stack, plan.uses.size());
  const at::Tensor& self = arguments[0].toTensor();
  const bool in_place = plan.result_sources[0] == 0;
  const size_t tensors = arguments.size() == 4 ? 3 : arguments[1].toTensor().is_cpu() ? 1 : 2;
  const auto number = number_of_call(arguments, tensors);
  if (!number) {
    return false;
  }
  std::array<const float*, 3> operands{};
  Touches touches;
  for (size_t index = 0; index < tensors; ++index) {
    const at::Tensor& tensor = arguments[index].toTensor();
    if (!is_row_of_floats(tensor) || (index > 0 && tensor.sizes() != self.sizes())) {
      return false;
    }
    check_extent(tensor);
    require_safe(tensor);
    operands[index] = static_cast<const float*>(tensor.const_data_ptr());
    if (in_place && index > 0 && overlap(self, tensor)) {
      return false;
    }
    if (step.checked) {
      add_touches(touches, tensor, plan.uses[index].role);
    }
  }
  if (step.checked) {
    check::access(step, touches);
  }
  at::Tensor result = in_place ? self : new_tensor(stream, self.sizes(), {}, self.dtype());
  auto* values = static_cast<float*>(const_cast<void*>(result.const_data_ptr()));
  expect_write(span_at(values, result.nbytes()));
  const auto loop = std::get<2>(kArithmetic[plan.arithmetic]);
  loop(values, self.numel(), {operands[0], operands[1], operands[2], *number});
  if (step.checked && !in_place) {
    check::access(step, {{Region(*result.unsafeGetTensorImpl()), Role::Overwritten}});
  }
  torch::jit::drop(stack, plan.uses.size());
  stack.emplace_back(std::move(result));
  return true;
}

void register_small_work() {
  for (size_t index = 0; index < std::size(kArithmetic); ++index) {
    const auto [name, overload, loop] = kArithmetic[index];
    for (const char* form : {"", "_"}) {
      find_plan(c10::str("aten::", name, form, overload))->arithmetic = index;
    }
  }
}

} // namespace npusim
