// One call of a routed operator: its device tensors, and its trip through the host kernel.
#pragma once

#include "dispatch/rules.h"
#include "dispatch/twin.h"
#include "runtime/generator.h"

namespace npusim {

using torch::jit::Stack;

// Calls `visit` on each defined tensor in the value, which it may replace. A list is copied first,
// since the caller may hold it too.
template <class Visit>
void visit_tensors(c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) {
      visit(value.toTensor());
    }
  } else if (value.isList()) {
    auto list = value.toList().copy();
    for (size_t index = 0; index < list.size(); ++index) {
      c10::IValue member = list.extract(index);
      visit_tensors(member, visit);
      list.set(index, std::move(member));
    }
    value = std::move(list);
  }
}

struct Operand {
  at::Tensor tensor;
  at::Tensor twin;
  Role role;
  int argument;
};

struct Call {
  // Replaces the device tensors among the arguments, on top of the stack, with twins.
  Call(Plan& plan, Stack& stack, bool resizable);
  ~Call();

  c10::IValue& argument(size_t index) { return stack[base + index]; }
  // The device tensor that a kernel's result is the twin of, if any.
  const Operand* operand_behind(const at::Tensor& result, int source) const;
  Touches touches() const;

  Plan& plan;
  Stack& stack;
  const size_t base;
  c10::SmallVector<Operand, 4> operands;
  RandomStatePtr random; // Set if the operator takes a generator.
};

// The one device that the arguments are on. Refuses mixed devices.
c10::DeviceIndex device_of_call(const Plan& plan, c10::ArrayRef<c10::IValue> arguments);

void check_call(
    const Step& step,
    const Plan& plan,
    c10::ArrayRef<c10::IValue> arguments,
    const Touches& touches);

// Runs the host kernel on the twins on top of the stack. `op` is the plan's, or its `out=` variant.
void run_on_host(
    const Plan& plan,
    const c10::OperatorHandle& op,
    Stack& stack,
    c10::DeviceIndex device,
    RandomState* random);

void launch(Plan& plan, Stack& stack, Verdict verdict);

} // namespace npusim
