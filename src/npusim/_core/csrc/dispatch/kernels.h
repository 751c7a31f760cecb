// The kernels that the core implements itself, and the registration of all of them.
#pragma once

#include <torch/library.h>

#include "dispatch/plan.h"

namespace npusim {

void resize_storage(const c10::Storage& storage, size_t bytes);
void resize_tensor(const at::Tensor& tensor, c10::IntArrayRef sizes);
void copy_tensor(const at::Tensor& destination, const at::Tensor& source, bool non_blocking);

// Copies between twins. One zero that is spread over a large tensor takes no host pages.
void copy_or_fill(const at::Tensor& destination, const at::Tensor& source);

at::Tensor make_compound_twin(const at::Tensor& tensor);
at::Tensor place_compound_result(const at::Tensor& result, Stream& stream);
void adopt_compound_update(const at::Tensor& tensor, const at::Tensor& twin, Stream& stream);

// Unused by tensors, and just above the CPU's key: autograd and modes have had their turn, and
// composite operators reach the hook only as the operators that they are made of.
constexpr auto kWatchKey = c10::DispatchKey::CustomRNGKeyId;

// Shows us the host's operators on a pinned or hollow tensor, and on its later views.
void watch_host_access(const at::Tensor& tensor);
bool is_watched(const at::Tensor& tensor);
at::Tensor unwatched_alias(const at::Tensor& tensor);

// Registers for good. A kernel that was there is replaced without torch's warning.
void install_kernel(const std::string& op, c10::DispatchKey key, torch::CppFunction kernel);
void install_fallback(c10::DispatchKey key, torch::CppFunction kernel);

template <class Function>
void install_own_kernel(const std::string& op, Function kernel) {
  install_kernel(op, c10::DispatchKey::PrivateUse1, torch::CppFunction(Function(kernel)));
  install_kernel(op, kOwnKernelKey, torch::CppFunction(Function(kernel)));
}

// Gives an operator the boxed kernel that runs it on the host.
void route(Plan& plan);
void route_on(Plan& plan, c10::DispatchKey key);
void route_gelu(Plan& plan);
void add_rule(Plan& plan, Rule rule);

void register_runtime();
bool fills_empty();

void register_factories();
void register_copies();
void register_fills();
void register_small_arithmetic();
void register_small_copies();
void register_composites();
void register_attention();
void register_host_hook();
void register_compound_layouts();
void register_routes();

void autocast(const std::string& op, const std::string& policy);
// torch's own lists of operators, by policy.
std::map<std::string, std::vector<std::string>> autocast_lists();

} // namespace npusim
