#include "dispatch/launch.h"

#include "check/checker.h"
#include "dispatch/deferred.h"
#include "dispatch/kernels.h"
#include "dispatch/weightless.h"
#include "memory/loan.h"

namespace npusim {

namespace {

// Results are placed in order, and a later one must not lie in the way of an earlier one. Small
// blocks and large ones never share a segment.
void clear_the_way(Call& call) {
  std::array<bool, 2> taken{};
  for (size_t index = 0; index < call.plan.result_sources.size(); ++index) {
    visit_tensors(call.argument(index), [&](const at::Tensor& result) {
      if (call.plan.result_sources[index] < 0 && is_plain(result) && result.numel() > 0 &&
          std::exchange(taken[is_small(block_size_for(result.nbytes()))], true)) {
        move_off_device(result.storage());
      }
    });
  }
}

// The kernel itself shows the shapes of the results, which are then placed on the device.
void run_at_once(Plan& plan, Stack& stack, Stream& stream, const Verdict& verdict) {
  // In a capture this follows a lifted rule, and the inputs are not computed yet.
  const bool checking = settings.checking && !stream.capture;
  Step step = check::next_step(stream, plan.name, checking ? current_site() : 0);
  step.checked = checking;
  if (plan.small_loop && plan.host_key == c10::DispatchKey::CPU && !verdict.keeps_strides) {
    const size_t count = plan.uses.size();
    if (auto result = plan.small_loop(plan, torch::jit::last(stack, count), stream, step);
        result.defined()) {
      torch::jit::drop(stack, count);
      stack.emplace_back(std::move(result));
      return;
    }
  }
  Call call(plan, stack);
  // A Python kernel might keep a tensor, and with it a block, for good.
  call.compute(step, call.random_state().get(), plan.python ? nullptr : &stream);
  if (has_open_loans()) {
    clear_the_way(call);
  }
  Touches written;
  const auto note_result = [&](const at::Tensor& tensor) {
    if (checking) {
      add_touches(written, tensor, Role::Overwritten);
    }
  };
  for (const Operand& operand : call.operands) {
    if (writes(operand.role) && is_plain(operand.tensor)) {
      const auto before = std::pair(operand.tensor.const_data_ptr(), operand.tensor.numel());
      adopt_resize(operand.tensor, operand.twin, stream, verdict.keeps_strides);
      if (before != std::pair(operand.tensor.const_data_ptr(), operand.tensor.numel())) {
        note_result(operand.tensor);
      }
    } else if (writes(operand.role)) {
      adopt_compound_update(operand.tensor, operand.twin, stream);
      note_result(operand.tensor);
    }
  }
  for (size_t index = 0; index < plan.result_sources.size(); ++index) {
    visit_tensors(call.argument(index), [&](at::Tensor& result) {
      if (const Operand* operand = call.operand_behind(result, plan.result_sources[index])) {
        result = operand->tensor;
      } else if (plan.result_sources[index] < 0) {
        result = place_result(std::move(result), stream, verdict.keeps_strides);
        note_result(result);
      }
    });
  }
  if (!written.empty()) {
    check::access(step, written);
  }
}

} // namespace

void launch(Plan& plan, Stack& stack, Verdict verdict) {
  require_device();
  Stream& stream = current_stream(device_of_call(plan, torch::jit::last(stack, plan.uses.size())));
  plan.calls.fetch_add(1, std::memory_order_relaxed);
  obey(verdict, plan, stream);
  const bool waited = verdict.synchronizes || verdict.falls_back;
  bool must_run = waited || (verdict.needs_values && !stream.capture);
  if (C10_UNLIKELY(stream.parked) && !must_run) {
    settle(stream);
  }
  std::optional<WeightlessCall> unweighted;
  if (C10_UNLIKELY(weightless())) {
    unweighted.emplace(plan, stack, verdict);
  }
  for (;; must_run = true) {
    if (C10_UNLIKELY(stream.parked) && must_run) {
      wait_until([&] { return !stream.parked; }, stream);
    }
    Turn turn(stream);
    if (unweighted && unweighted->skip(stream)) {
      break;
    }
    if (C10_LIKELY(!stream.defers()) || (must_run && !stream.parked)) {
      run_at_once(plan, stack, stream, verdict);
    } else if (must_run || !defer_call(plan, stack, stream, verdict)) {
      continue;
    }
    if (unweighted) {
      unweighted->computed(stream);
    }
    break;
  }
  if (waited && !stream.capture) {
    query(stream);
  }
}

} // namespace npusim
