#include "dispatch/deferred.h"

#include <ATen/EmptyTensor.h>

#include "check/checker.h"
#include "dispatch/kernels.h"
#include "dispatch/widening.h"
#include "runtime/graph.h"

namespace npusim {

namespace {

at::Tensor stand_in(const at::Tensor& like, bool meta) {
  at::Tensor tensor =
      at::detail::empty_strided_meta(like.sizes(), like.strides(), like.scalar_type());
  if (!meta) {
    // calloc's pages are not committed unless the kernel touches them.
    const size_t bytes = tensor.storage().nbytes();
    void* zeros = std::calloc(bytes + 1, 1);
    TORCH_CHECK_WITH(OutOfMemoryError, zeros, "npusim: the host is out of memory");
    tensor = at::detail::empty_cpu({0}, like.scalar_type());
    tensor.storage().set_data_ptr_noswap({zeros, zeros, &std::free, c10::kCPU});
    tensor.storage().set_nbytes(bytes);
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides());
  }
  return tensor;
}

// A run of the operator on stand-ins, which shows the shapes of its results.
struct Rehearsal {
  Rehearsal(const Call& call, c10::DeviceIndex device, bool meta)
      : results(call.stack.begin() + call.base, call.stack.end()) {
    for (size_t index = 0; index < results.size(); ++index) {
      if (call.plan.uses[index].tensors) {
        visit_tensors(results[index], [&](at::Tensor& tensor) {
          const size_t next = operands.size();
          if (next < call.operands.size() && call.operands[next].twin.is_same(tensor)) {
            operands.push_back(tensor = stand_in(tensor, meta));
          }
        });
      }
    }
    if (!meta) {
      RandomState throwaway;
      run_on_host(call.plan, call.plan.op, results, device, &throwaway);
      return;
    }
    if (call.plan.generator >= 0) {
      results[call.plan.generator] = c10::IValue();
    }
    if (call.plan.device >= 0) {
      results[call.plan.device] = c10::Device(c10::kMeta);
    }
    PythonHostScope python;
    HostScope scope;
    call.plan.op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &results);
  }

  Stack results;
  std::vector<at::Tensor> operands;
};

// The host kernel is the authority on shapes and types, but it may object to zeros.
Rehearsal rehearse(const Call& call, c10::DeviceIndex device) {
  if (call.plan.shapes_from_meta) {
    return {call, device, true};
  }
  std::exception_ptr objection;
  try {
    return {call, device, false};
  } catch (const std::exception& error) {
    if (is_refusal(error)) {
      throw;
    }
    objection = std::current_exception();
  }
  try {
    return {call, device, true};
  } catch (const std::exception&) {
    std::rethrow_exception(objection);
  }
}

// The overload that takes the same arguments and then the results, if the CPU has a kernel for it.
std::optional<c10::OperatorHandle> find_out_variant(const Plan& plan) {
  const auto& schema = plan.op.schema();
  if (plan.host_key != c10::DispatchKey::CPU || plan.generator >= 0 || schema.is_mutable() ||
      plan.op.hasTag(at::Tag::dynamic_output_shape)) {
    return std::nullopt;
  }
  const auto& overload = schema.overload_name();
  for (const auto& name : {overload + "_out", std::string("out"), std::string("grad_input")}) {
    const auto op = c10::Dispatcher::singleton().findSchema({schema.name(), name});
    if (!op || !op->hasKernelForDispatchKey(c10::DispatchKey::CPU)) {
      continue;
    }
    const auto& given = schema.arguments();
    const auto& taken = op->schema().arguments();
    const auto same = [](const c10::Argument& a, const c10::Argument& b) {
      return a.name() == b.name() && *a.type() == *b.type();
    };
    if (taken.size() == given.size() + schema.returns().size() &&
        std::equal(given.begin(), given.end(), taken.begin(), same) &&
        taken[given.size()].is_out()) {
      return op;
    }
  }
  return std::nullopt;
}

class KernelTask : public AddressedTask {
 public:
  KernelTask(const Call& call, Stream& stream)
      : AddressedTask(call.plan.name, stream),
        plan_(call.plan),
        op_(call.plan.op),
        random_(call.random),
        arguments_(call.stack.begin() + call.base, call.stack.end()) {
    // Host tensors are passed by value, as scalars are.
    for (size_t index = 0; index < arguments_.size(); ++index) {
      if (plan_.uses[index].tensors) {
        visit_tensors(arguments_[index], [](at::Tensor& tensor) {
          if (tensor.storage().data_ptr().get_context()) {
            HostScope scope;
            const bool wrapped = tensor.unsafeGetTensorImpl()->is_wrapped_number();
            tensor = tensor.clone();
            if (wrapped) {
              tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
            }
          }
        });
      }
    }
  }

  // Call for each tensor among the kernel's results, in order; undefined for one to ignore.
  void add_result(const at::Tensor& tensor) {
    results_.push_back(tensor.defined() ? make_twin(tensor) : at::Tensor());
    if (tensor.defined()) {
      use(tensor, Role::Overwritten);
    }
  }

  void write_through_out() {
    const auto defined = [](const at::Tensor& result) { return result.defined(); };
    if (results_.size() == plan_.result_sources.size() && !wider_dtype(plan_, arguments_) &&
        std::all_of(results_.begin(), results_.end(), defined)) {
      if (const auto out = find_out_variant(plan_)) {
        op_ = *out;
        arguments_.insert(arguments_.end(), results_.begin(), results_.end());
        results_.clear();
      }
    }
  }

  void run(Stream& stream) override {
    const Step step = begin(stream);
    if (settings.checking) {
      check_call(step, plan_, arguments_, touches_);
    }
    Stack stack = arguments_;
    run_on_host(plan_, op_, stack, stream.device, random_.get());
    auto target = results_.begin();
    for (size_t index = 0; index < stack.size() && target != results_.end(); ++index) {
      visit_tensors(stack[index], [&](at::Tensor& result) {
        if (target != results_.end() && target++->defined()) {
          store(target[-1], result);
        }
      });
    }
  }

 private:
  void store(const at::Tensor& target, const at::Tensor& result) const {
    TORCH_CHECK(
        target.sizes() == result.sizes(),
        name(),
        " gave a result of size ",
        result.sizes(),
        " where one of size ",
        target.sizes(),
        " was allocated. A result whose size depends on values cannot be captured.");
    HostScope scope;
    target.copy_(result);
  }

  const Plan& plan_;
  c10::OperatorHandle op_;
  RandomStatePtr random_;
  Stack arguments_;
  std::vector<at::Tensor> results_;
};

class FunctionTask : public AddressedTask {
 public:
  FunctionTask(const char* name, HostFunction function, Stream& stream)
      : AddressedTask(name, stream), function_(std::move(function)) {}

  void add_argument(const at::Tensor& tensor, Role role) {
    if (tensor.is_privateuseone()) {
      check_extent(tensor);
      use(tensor, role);
    }
    twins_.push_back(tensor.is_privateuseone() ? make_twin(tensor) : tensor);
  }

  void run(Stream& stream) override {
    const Step step = begin(stream);
    if (settings.checking) {
      check::access(step, touches_);
    }
    Scoped<c10::DeviceIndex> on_device(kernel_device, stream.device);
    PythonHostScope python;
    HostScope scope;
    function_(twins_);
  }

 private:
  HostFunction function_;
  std::vector<at::Tensor> twins_;
};

void reshape_like(const Operand& operand, const at::Tensor& rehearsed) {
  operand.tensor.unsafeGetTensorImpl()->set_sizes_contiguous({0});
  resize_tensor(operand.tensor, rehearsed.sizes());
  const auto* tensor = operand.tensor.unsafeGetTensorImpl();
  auto* twin = operand.twin.unsafeGetTensorImpl();
  twin->set_storage_keep_dtype(make_twin(operand.tensor).storage());
  twin->set_sizes_and_strides(tensor->sizes(), tensor->strides(), tensor->storage_offset());
}

} // namespace

AddressedTask::AddressedTask(const char* op, Stream& stream)
    : op_(op), site_(settings.checking ? current_site() : 0), issued_on_(stream) {}

Step AddressedTask::begin(Stream& stream) const {
  Step step = check::next_step(stream, op_, site_);
  step.replayed = true;
  return step;
}

void AddressedTask::use(const at::Tensor& tensor, Role role) {
  const Region region(*tensor.unsafeGetTensorImpl());
  touches_.push_back({region, role});
  Lock lock;
  Block* block = block_of(tensor.storage().data_ptr());
  if (!block) {
    return foreign_.push_back(tensor.storage());
  }
  mappings_.push_back(block->segment->mapping);
  Capture* capture = issued_on_.capture;
  if (!capture || role == Role::Unread || region.empty()) {
    return;
  }
  if (block->segment->pool == capture->pool.get()) {
    if (writes(role)) {
      capture->written.push_back(region.span());
    }
    return;
  }
  if (!block->lifetime) {
    block->lifetime = std::make_shared<Lifetime>();
    block->lifetime->pool = block->segment->pool->shared_from_this();
  }
  borrowed_.push_back({block->lifetime, writes(role)});
}

void AddressedTask::audit(Stream& stream) const {
  for (const auto& [lifetime, written] : borrowed_) {
    // Another graph's pool keeps a freed tensor's bytes for as long as that graph lives.
    if (lifetime->ended && !(lifetime->pool->serves_graphs && lifetime->pool->users > 0)) {
      check::report_stale({op_, site_}, written, *lifetime, stream);
    }
  }
}

void defer_call(Plan& plan, Stack& stack, Stream& stream, const Verdict& verdict) {
  Call call(plan, stack, false);
  for (const Operand& operand : call.operands) {
    TORCH_CHECK_NOT_IMPLEMENTED(
        is_plain(operand.tensor), "npusim does not simulate capturing sparse or nested tensors");
  }
  Rehearsal rehearsal = rehearse(call, stream.device);
  for (size_t index = 0; index < call.operands.size(); ++index) {
    const Operand& operand = call.operands[index];
    if (writes(operand.role) && operand.tensor.sizes() != rehearsal.operands[index].sizes()) {
      reshape_like(operand, rehearsal.operands[index]);
    }
  }
  auto task = std::make_shared<KernelTask>(call, stream);
  for (const Operand& operand : call.operands) {
    task->use(operand.tensor, operand.role);
  }
  for (size_t index = 0; index < rehearsal.results.size(); ++index) {
    visit_tensors(rehearsal.results[index], [&](at::Tensor& result) {
      const auto& stand_ins = rehearsal.operands;
      const size_t place = std::find_if(
                               stand_ins.begin(),
                               stand_ins.end(),
                               [&](const at::Tensor& other) { return other.is_same(result); }) -
                           stand_ins.begin();
      const at::Tensor& twin = place < stand_ins.size() ? call.operands[place].twin : result;
      if (const Operand* operand = call.operand_behind(twin, plan.result_sources[index])) {
        result = operand->tensor;
        return task->add_result({});
      }
      const bool strided = verdict.keeps_strides && result.is_non_overlapping_and_dense();
      result = new_tensor(
          stream, result.sizes(), strided ? result.strides() : c10::IntArrayRef(), result.dtype());
      task->add_result(result);
      if (stream.capture) {
        check::mark_unwritten(Region(*result.unsafeGetTensorImpl()).span(), "graph capture");
      }
    });
  }
  task->write_through_out();
  stack.resize(call.base);
  std::move(rehearsal.results.begin(), rehearsal.results.end(), std::back_inserter(stack));
  submit(stream, std::move(task));
}

void launch_function(
    const char* name,
    HostFunction function,
    const std::vector<at::Tensor>& tensors,
    const std::vector<Role>& roles,
    Stream& stream) {
  require_device();
  auto task = std::make_shared<FunctionTask>(name, std::move(function), stream);
  for (size_t index = 0; index < tensors.size(); ++index) {
    task->add_argument(tensors[index], roles[index]);
  }
  submit(stream, std::move(task));
}

} // namespace npusim
