#include "dispatch/widening.h"

namespace npusim {

namespace {

bool is_cube_operand(const c10::IValue& value) {
  if (!value.isTensor()) {
    return true;
  }
  const auto type = value.toTensor().scalar_type();
  return is_plain(value.toTensor()) &&
         (type == at::kHalf || type == at::kBFloat16 || type == at::kFloat);
}

// Most CPUs have no float16 product. In float32, rounded once, it is many times faster, and the
// CPU's kernel accumulates in float32 too. Operands of different dtypes need it as well: op-plugin
// passes them on unchecked (op_plugin/ops/opapi/MmKernelNpuOpApi.cpp and its siblings).
bool multiplies_in_float32(const Plan& plan, c10::ArrayRef<c10::IValue> arguments) {
  constexpr int64_t kFewestRows = 8; // With fewer, converting the other operand costs more.
  if (!std::all_of(arguments.begin(), arguments.end(), is_cube_operand)) {
    return false;
  }
  const at::Tensor& matrix = arguments[plan.matrix].toTensor();
  const auto differs = [&](const c10::IValue& value) {
    return value.isTensor() && value.toTensor().dtype() != matrix.dtype();
  };
  return std::any_of(arguments.begin(), arguments.end(), differs) ||
         (matrix.scalar_type() == at::kHalf && matrix.dim() >= 2 && matrix.size(-2) >= kFewestRows);
}

} // namespace

std::optional<at::ScalarType> wider_dtype(const Plan& plan, c10::ArrayRef<c10::IValue> arguments) {
  if (plan.matrix >= 0) {
    return multiplies_in_float32(plan, arguments) ? std::optional(at::kFloat) : std::nullopt;
  }
  for (const auto& [narrow, wide] : plan.widenings) {
    if (arguments[0].toTensor().scalar_type() == narrow && is_plain(arguments[0].toTensor())) {
      return wide;
    }
  }
  return std::nullopt;
}

void run_widened(const Plan& plan, Stack& stack, at::ScalarType wide) {
  const size_t base = stack.size() - plan.uses.size();
  const auto narrow = stack[base].toTensor().scalar_type();
  for (size_t index = base; index < stack.size(); ++index) {
    visit_tensors(stack[index], [&](at::Tensor& tensor) {
      if (index == base || tensor.is_floating_point()) { // The others are indices.
        tensor = tensor.to(wide);
      }
    });
  }
  plan.op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  for (size_t index = base; index < stack.size(); ++index) {
    visit_tensors(stack[index], [&](at::Tensor& result) { result = result.to(narrow); });
  }
}

} // namespace npusim
