// Operators that torch calls only for accelerators, or whose CPU kernel will not do.
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/matmul_native.h>
#include <ATen/ops/one_hot_native.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/repeat_interleave_native.h>

#include "base/python.h"
#include "dispatch/kernels.h"
#include "streams/generator.h"

namespace npusim {

namespace {

using Bias = const std::optional<at::Tensor>&;

at::Tensor with_bias(const at::Tensor& gates, Bias bias) {
  return bias && bias->defined() ? gates + *bias : gates;
}

// The two cells are made of differentiable operators, so their gradients use no workspace.
std::tuple<at::Tensor, at::Tensor, at::Tensor> lstm_cell(
    const at::Tensor& input_gates,
    const at::Tensor& hidden_gates,
    const at::Tensor& cell,
    Bias input_bias,
    Bias hidden_bias) {
  auto gates =
      (with_bias(hidden_gates, hidden_bias) + with_bias(input_gates, input_bias)).chunk(4, 1);
  gates = {gates[0].sigmoid(), gates[1].sigmoid(), gates[2].tanh(), gates[3].sigmoid()};
  auto next_cell = gates[1] * cell + gates[0] * gates[2];
  return {gates[3] * next_cell.tanh(), next_cell, at::cat(gates, 1).detach()};
}

std::tuple<at::Tensor, at::Tensor> gru_cell(
    const at::Tensor& input_gates,
    const at::Tensor& hidden_gates,
    const at::Tensor& hidden,
    Bias input_bias,
    Bias hidden_bias) {
  const auto from_input = with_bias(input_gates, input_bias).chunk(3, 1);
  const auto from_hidden = with_bias(hidden_gates, hidden_bias).chunk(3, 1);
  const auto reset = (from_hidden[0] + from_input[0]).sigmoid();
  const auto update = (from_hidden[1] + from_input[1]).sigmoid();
  const auto candidate = (from_input[2] + from_hidden[2] * reset).tanh();
  return {(hidden - candidate) * update + candidate, hidden.new_empty({0})};
}

// The CPU's kernel takes no generator, and would draw from the CPU's.
std::tuple<at::Tensor, at::Tensor> dropout_on_host(
    const at::Tensor& input, double p, std::optional<bool> train) {
  if (!train.value_or(true)) {
    return {input.clone(), at::ones_like(input, at::kBool)};
  }
  auto mask = at::empty(input.sizes(), at::kBool).bernoulli_(1 - p, generator_at(kernel_draw()));
  return {input.mul(mask).mul_(p == 1 ? 0 : 1 / (1 - p)), mask};
}

// It takes int32 and uint8 too. Source: op-plugin:op_plugin/ops/opapi/OneHotKernelNpuOpApi.cpp
at::Tensor one_hot(const at::Tensor& self, int64_t classes) {
  const auto type = self.scalar_type();
  return type == at::kInt || type == at::kByte
             ? at::native::one_hot(self.to(at::kLong), classes).to(type)
             : at::native::one_hot(self, classes);
}

// torch may swap the operands, and the hardware's result has the dtype of the first.
// Source: op-plugin:op_plugin/ops/opapi/MatmulKernelNpuOpApi.cpp
at::Tensor matmul(const at::Tensor& self, const at::Tensor& other) {
  const at::Tensor result = at::native::matmul(self, other);
  return self.dtype() == other.dtype() ? result : result.to(self.scalar_type());
}

// patches/mirrored/sharded_repeats.py computes it for a DTensor.
at::Tensor repeat_interleave(
    const at::Tensor& self,
    c10::SymInt repeats,
    std::optional<int64_t> dim,
    std::optional<c10::SymInt> output_size) {
  const at::Tensor result = self.key_set().has(c10::DispatchKey::Python)
                                ? ask_for_tensor("repeat_subclass", {self, repeats, dim})
                                : at::Tensor();
  return result.defined() ? result
                          : at::native::repeat_interleave_symint(self, repeats, dim, output_size);
}

} // namespace

void register_composites() {
  for (const auto key : {c10::DispatchKey::PrivateUse1, c10::DispatchKey::AutogradPrivateUse1}) {
    install_kernel("aten::_thnn_fused_lstm_cell", key, torch::CppFunction(TORCH_FN(lstm_cell)));
    install_kernel("aten::_thnn_fused_gru_cell", key, torch::CppFunction(TORCH_FN(gru_cell)));
  }
  install_kernel(
      "aten::native_dropout", kHostKernelKey, torch::CppFunction(TORCH_FN(dropout_on_host)));
  // Their rules (hardware/rules/native.py) put a guard in front, which calls these.
  install_kernel("aten::matmul", kOwnKernelKey, torch::CppFunction(TORCH_FN(matmul)));
  install_kernel("aten::one_hot", kOwnKernelKey, torch::CppFunction(TORCH_FN(one_hot)));
  install_kernel(
      "aten::repeat_interleave.self_int",
      kOwnKernelKey,
      torch::CppFunction(TORCH_FN(repeat_interleave)));
}

} // namespace npusim
