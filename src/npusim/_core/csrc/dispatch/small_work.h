// For a small tensor, the CPU's kernel takes much longer to set up than to compute. So the core has
// its own loops for copies, and for the simplest arithmetic in float32.
// tests/core/test_small_work.py shows that they give the CPU's bits.
#pragma once

#include "dispatch/call.h"

namespace npusim {

// Whether it has too few elements for the CPU's threads, and its bytes are its values.
inline bool is_small_and_plain(const at::Tensor& tensor) {
  constexpr int64_t kThreadsFrom = 32768;
  constexpr c10::DispatchKeySet kOthers{
      c10::DispatchKey::Conjugate, c10::DispatchKey::Negative, c10::DispatchKey::ZeroTensor};
  return !tensor.key_set().has_any(kOthers) && is_plain(tensor) && 0 < tensor.numel() &&
         tensor.numel() < kThreadsFrom;
}

inline bool may_overlap(const at::Tensor& a, const at::Tensor& b) {
  const auto bytes = [](const at::Tensor& x) { return Region(*x.unsafeGetTensorImpl()).span(); };
  return bytes(a).overlaps(bytes(b));
}

// Does nothing and returns false if the copy is not of that kind.
bool copy_small(const at::Tensor& destination, const at::Tensor& source);

// Shows the checker a call's operands, and gives the tensor that its loop must fill. That is the
// first operand if the call is in place, and otherwise a new tensor of these sizes.
at::Tensor begin_small(
    const Plan& plan,
    c10::ArrayRef<const at::Tensor*> operands,
    c10::IntArrayRef sizes,
    Stream& stream,
    const Step& step);

} // namespace npusim
