// The extension module: set-up, operator policy and generators. core.pyi documents it.
#include <torch/csrc/Exceptions.h>

#include "base/journal.h"
#include "dispatch/kernels.h"
#include "dispatch/rules.h"
#include "dispatch/weightless.h"
#include "memory/loan.h"
#include "memory/pinned.h"
#include "python/bridge.h"
#include "streams/generator.h"

namespace npusim {

namespace {

Plan& existing_plan(const std::string& op) {
  Plan* plan = find_plan(op);
  TORCH_CHECK_VALUE(plan, "There is no operator ", op);
  return *plan;
}

void install() {
  register_runtime();
  register_device_allocator();
  register_lending_allocator();
  register_pinned_allocator();
  register_factories();
  register_copies();
  register_fills();
  register_small_arithmetic();
  register_small_copies();
  register_composites();
  register_attention();
  register_routes();
  register_compound_layouts();
  register_host_hook();
  patch_tensor_methods();
}

void bind_settings(py::module_& module) {
  module.def("install", [] {
    static std::once_flag once;
    std::call_once(once, install);
  });
  module.def("on", &set_handler);
  module.def(
      "set_device_count", [](int count) { settings.devices = std::clamp(count, 0, kMaxDevices); });
  module.def("mark_initialized", [] { settings.initialized = true; });
  module.def("is_initialized", [] { return settings.initialized.load(); });
  module.def("is_forked", [] { return settings.forked.load(); });
  module.def("set_jit_compile", [](bool on) { settings.jit_compile = on; });
  module.def("set_fills_empty", [](bool on) { settings.fills_empty = on; });
  module.def("set_host_lacks_bfloat16", [](bool on) { settings.host_lacks_bfloat16 = on; });
  module.def("fills_empty", &fills_empty);
  module.def("announce_synchronization", [](bool on) { settings.announces_synchronization = on; });
  module.def("current_device", [] { return static_cast<int>(current_device()); });
  module.def("set_device", [](int64_t index) { set_device_unchecked(resolve_device(index)); });
}

void bind_operators(py::module_& module) {
  module.def(
      "route",
      [](const std::string& op, bool shapes_from_meta, bool synchronizes) {
        Plan& plan = existing_plan(op);
        plan.python = plan.op.operator_name().getNamespace() != "aten";
        plan.shapes_from_meta = shapes_from_meta;
        plan.synchronizes = synchronizes;
        route(plan);
      },
      py::arg("op"),
      py::arg("shapes_from_meta") = false,
      py::arg("synchronizes") = false);
  module.def("route_gelu", [](const std::string& op) { route_gelu(existing_plan(op)); });
  module.def("has_operator", [](const std::string& op) { return find_plan(op) != nullptr; });
  module.def(
      "describe", [](const std::string& op, const std::string& argument, const std::string& role) {
        existing_plan(op).describe(argument, role);
      });
  module.def(
      "add_rule",
      [](const std::string& op,
         int64_t id,
         const std::string& effect,
         const std::vector<ConditionRow>& conditions) {
        Plan* plan = find_plan(op);
        if (plan) {
          add_rule(*plan, parse_rule(*plan, id, effect, conditions));
        }
        return plan != nullptr;
      });
  module.def(
      "widen",
      [](const std::string& op,
         at::ScalarType narrow,
         at::ScalarType wide,
         const std::string& by,
         const std::string& flag,
         bool sparse,
         bool first_only) {
        Plan& plan = existing_plan(op);
        const auto place = [&](const std::string& name) {
          return name.empty() ? -1 : plan.existing_argument(name);
        };
        plan.widenings.push_back({narrow, wide, place(by), place(flag), sparse, first_only});
      },
      py::arg("op"),
      py::arg("narrow"),
      py::arg("wide"),
      py::arg("by") = "",
      py::arg("flag") = "",
      py::arg("sparse") = false,
      py::arg("first_only") = false);
  module.def("dtype_code", [](at::ScalarType dtype) { return static_cast<int>(dtype); });
  module.def("suspend_rules", [](bool on) { return std::exchange(rules_suspended, on); });
  module.def("keep_cpu_strides", [](bool on) { return std::exchange(cpu_strides, on); });
  module.def("autocast", &autocast);
  module.def("autocast_lists", &autocast_lists);
  module.def("op_counts", &call_counts);
}

void bind_weightless(py::module_& module) {
  module.def("set_weightless", [](size_t elements) { settings.hollow_from = elements; });
  module.def(
      "describe_outline",
      [](const std::string& op, bool needs_real_values, bool reads) {
        existing_plan(op).needs_real_values |= needs_real_values;
        existing_plan(op).outline_reads |= reads;
      },
      py::arg("op"),
      py::arg("needs_real_values") = false,
      py::arg("reads") = false);
  module.def("is_hollow", [](const at::Tensor& x) { return contents_of(x) == Contents::Hollow; });
  module.def("is_real", [](const at::Tensor& x) { return contents_of(x) == Contents::Real; });
  module.def("make_hollow", &make_hollow, py::call_guard<py::gil_scoped_release>());
  module.def("hollow_reads", &journal::hollow_reads);
}

void bind_generators(py::module_& module) {
  module.def("default_generator", [](int64_t device) {
    return default_generator(resolve_device(device));
  });
  module.def("kernel_philox", [] {
    const RandomState state = kernel_draw();
    return std::pair(state.seed, state.offset);
  });
}

} // namespace

} // namespace npusim

PYBIND11_MODULE(core, module) {
  pybind11::register_local_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(error);
    } catch (const c10::Error&) {
      torch::translate_exception_to_python(error);
    } catch (const python_error&) {
      torch::translate_exception_to_python(error);
    }
  });
  npusim::bind_settings(module);
  npusim::bind_operators(module);
  npusim::bind_weightless(module);
  npusim::bind_generators(module);
  npusim::bind_checker(module);
  npusim::bind_memory(module);
  npusim::bind_streams(module);
}
