#include "dispatch/call.h"

#include "check/checker.h"
#include "check/rows.h"
#include "dispatch/deferred.h"
#include "dispatch/kernels.h"
#include "dispatch/widening.h"
#include "memory/loan.h"

namespace npusim {

namespace {

bool is_zero(const c10::IValue& value) {
  return (value.isInt() || value.isDouble()) && value.toScalar().toDouble() == 0;
}

Role role_in_call(const Plan& plan, size_t index, const c10::IValue* arguments) {
  const Use& use = plan.uses[index];
  if (index == 0 && plan.beta >= 0 && is_zero(arguments[plan.beta])) {
    return writes(use.role) ? Role::Overwritten : Role::Unread;
  }
  if (use.written_in_training) {
    return plan.training < 0 || arguments[plan.training].toBool() ? Role::Accumulated : Role::Read;
  }
  return use.role;
}

// The CPU's key for the layouts among the arguments.
c10::DispatchKeySet host_keys(c10::ArrayRef<c10::IValue> arguments) {
  c10::DispatchKeySet keys(c10::DispatchKey::CPU);
  const auto add = [&](const c10::IValue& value) {
    keys = value.isTensor() ? keys | (value.toTensor().key_set() & kCompoundKeys) : keys;
  };
  for (const auto& value : arguments) {
    add(value);
    if (value.isTensorList()) {
      std::for_each(value.toListRef().begin(), value.toListRef().end(), add);
    }
  }
  return keys;
}

void run_at_once(Plan& plan, Stack& stack, Stream& stream, const Verdict& verdict) {
  const bool checking = settings.checking;
  const Step step = check::next_step(stream, plan.name, checking ? current_site() : 0);
  Call call(plan, stack, true);
  if (checking) {
    check_call(step, plan, torch::jit::last(stack, plan.uses.size()), call.touches());
  }
  {
    // A Python kernel might keep a tensor, and with it a block, for good.
    Scoped<Stream*> lending(lender, plan.python ? nullptr : &stream);
    run_on_host(plan, plan.op, stack, stream.device, call.random.get());
  }
  Touches written;
  const auto note_written = [&](const at::Tensor& tensor) {
    if (checking && is_plain(tensor)) {
      written.push_back({Region(*tensor.unsafeGetTensorImpl()), Role::Overwritten});
    }
  };
  for (const Operand& operand : call.operands) {
    if (writes(operand.role) && is_plain(operand.tensor)) {
      const auto before = std::pair(operand.tensor.const_data_ptr(), operand.tensor.numel());
      adopt_resize(operand.tensor, operand.twin, stream, verdict.keeps_strides);
      if (before != std::pair(operand.tensor.const_data_ptr(), operand.tensor.numel())) {
        note_written(operand.tensor);
      }
    } else if (writes(operand.role)) {
      adopt_compound_update(operand.tensor, operand.twin, stream);
    }
  }
  for (size_t index = 0; index < plan.result_sources.size(); ++index) {
    visit_tensors(call.argument(index), [&](at::Tensor& result) {
      if (const Operand* operand = call.operand_behind(result, plan.result_sources[index])) {
        result = operand->tensor;
      } else if (plan.result_sources[index] < 0) {
        result = place_result(std::move(result), stream, verdict.keeps_strides);
        note_written(result);
      }
    });
  }
  if (!written.empty()) {
    check::access(step, written);
  }
}

} // namespace

c10::DeviceIndex device_of_call(const Plan& plan, c10::ArrayRef<c10::IValue> arguments) {
  std::optional<c10::Device> device;
  std::optional<std::pair<c10::Device, size_t>> stranger;
  const auto inspect = [&](const c10::IValue& value, size_t index) {
    if (!value.isTensor() || !value.toTensor().defined()) {
      return;
    }
    const at::Tensor& tensor = value.toTensor();
    const Use& use = plan.uses[index];
    if (tensor.is_privateuseone() && (!device || device == tensor.device())) {
      device = tensor.device();
    } else if (
        !tensor.is_cpu() || !(use.may_be_on_host || (tensor.dim() == 0 && !writes(use.role)))) {
      stranger = {tensor.device(), index};
    }
  };
  for (size_t index = 0; index < arguments.size(); ++index) {
    if (plan.uses[index].tensors && arguments[index].isList()) {
      for (const auto& member : arguments[index].toListRef()) {
        inspect(member, index);
      }
    } else {
      inspect(arguments[index], index);
    }
  }
  if (!device && plan.device >= 0 && arguments[plan.device].isDevice()) {
    device = arguments[plan.device].toDevice();
  }
  if (C10_UNLIKELY(stranger && device)) {
    const auto& name = plan.op.schema().arguments()[stranger->second].name();
    refuse("mixed_devices", {device->str(), stranger->first.str(), name, plan.name});
  }
  return resolve_device(device ? device->index() : -1);
}

Call::Call(Plan& plan, Stack& stack, bool resizable)
    : plan(plan), stack(stack), base(stack.size() - plan.uses.size()) {
  for (size_t index = 0; index < plan.uses.size(); ++index) {
    if (!plan.uses[index].tensors) {
      continue;
    }
    const Role role = role_in_call(plan, index, &argument(0));
    visit_tensors(argument(index), [&](at::Tensor& tensor) {
      if (!tensor.is_privateuseone()) {
        return;
      }
      at::Tensor twin;
      if (C10_LIKELY(is_plain(tensor))) {
        check_extent(tensor);
        require_safe(tensor);
        // Long lists are searched only at their end, to stay linear.
        const auto first = operands.end() - std::min<size_t>(operands.size(), 16);
        const auto alias = std::find_if(first, operands.end(), [&](const Operand& other) {
          return is_plain(other.tensor) && other.tensor.is_alias_of(tensor);
        });
        twin = alias == operands.end()         ? make_twin(tensor, nullptr, resizable)
               : alias->tensor.is_same(tensor) ? alias->twin
                                               : make_twin(tensor, &alias->twin);
      } else {
        twin = make_compound_twin(tensor);
      }
      operands.push_back(
          {std::exchange(tensor, twin), std::move(twin), role, static_cast<int>(index)});
    });
  }
  if (plan.generator >= 0) {
    const auto& given = argument(plan.generator);
    const bool chosen = given.isGenerator() && given.toGenerator().defined();
    const auto device = operands.empty() ? -1 : operands[0].tensor.get_device();
    random = state_of(chosen ? given.toGenerator() : default_generator(device));
  }
  if (plan.device >= 0) {
    argument(plan.device) = c10::Device(c10::kCPU);
  }
}

Call::~Call() {
  if (!plan.python) {
    for (Operand& operand : operands) {
      recycle_twin(std::move(operand.twin));
    }
  }
}

const Operand* Call::operand_behind(const at::Tensor& result, int source) const {
  for (const Operand& operand : operands) {
    // A Python kernel may return another object for the argument that it wrote.
    if (operand.twin.is_same(result) ? source >= 0 || writes(operand.role)
                                     : plan.python && operand.argument == source) {
      return &operand;
    }
  }
  return nullptr;
}

Touches Call::touches() const {
  Touches touches;
  for (const Operand& operand : operands) {
    if (is_plain(operand.twin)) {
      touches.push_back({Region(*operand.twin.unsafeGetTensorImpl()), operand.role});
    }
  }
  return touches;
}

void check_call(
    const Step& step,
    const Plan& plan,
    c10::ArrayRef<c10::IValue> arguments,
    const Touches& touches) {
  if (!plan.selects_rows) {
    return check::access(step, touches);
  }
  Touches narrowed = touches;
  narrow_to_rows(plan, arguments, narrowed);
  check::access(step, narrowed);
}

void run_on_host(
    const Plan& plan,
    const c10::OperatorHandle& op,
    Stack& stack,
    c10::DeviceIndex device,
    RandomState* random) {
  if (plan.generator >= 0) {
    stack[stack.size() - plan.uses.size() + plan.generator] = generator_at(advance(*random));
  }
  Scoped<RandomState*> state(kernel_random_state, random);
  Scoped<c10::DeviceIndex> on_device(kernel_device, device);
  std::optional<PythonHostScope> python;
  if (plan.python) {
    python.emplace();
  }
  HostScope scope;
  try {
    const auto arguments = torch::jit::last(stack, plan.uses.size());
    if (const auto wide = op == plan.op ? wider_dtype(plan, arguments) : std::nullopt) {
      run_widened(plan, stack, *wide);
    } else if (plan.host_key == c10::DispatchKey::CPU) {
      op.redispatchBoxed(host_keys(arguments), &stack);
    } else {
      op.callBoxedForDispatchKey(plan.host_key, stack);
    }
  } catch (c10::Error& error) {
    if (plan.indexes && error.msg().find("out of") != std::string::npos) {
      error.add_context(
          "npusim raises this at once. The hardware reports an index that is out of range late, "
          "at a later operator or synchronization, if at all.");
    }
    throw;
  }
}

void launch(Plan& plan, Stack& stack, Verdict verdict) {
  require_device();
  Stream& stream = current_stream(device_of_call(plan, torch::jit::last(stack, plan.uses.size())));
  plan.calls.fetch_add(1, std::memory_order_relaxed);
  obey(verdict, plan, stream);
  if (C10_UNLIKELY(stream.defers())) {
    const bool must_run = !stream.capture && (verdict.needs_values || verdict.falls_back);
    must_run ? wait_until([&] { return !stream.parked; }, stream) : settle(stream);
    if (!must_run && stream.defers()) {
      return defer_call(plan, stack, stream, verdict);
    }
  }
  run_at_once(plan, stack, stream, verdict);
  if (verdict.synchronizes || verdict.falls_back) {
    query(stream);
  }
}

} // namespace npusim
