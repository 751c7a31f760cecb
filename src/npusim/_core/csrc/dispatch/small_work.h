// For a small tensor, the CPU's kernel takes much longer to set up than to compute. So the core has
// its own loops for copies, and for the simplest arithmetic in float32.
// tests/core/test_small_work.py shows that they give the CPU's bits.
#pragma once

#include "dispatch/call.h"

namespace npusim {

// Each does nothing and returns false if the call is not of that kind.
bool copy_small(const at::Tensor& destination, const at::Tensor& source);
bool compute_small(const Plan& plan, Stack& stack, Stream& stream, const Step& step);

} // namespace npusim
