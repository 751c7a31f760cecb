// Calls that the host runs in a wider dtype than they were made in.
#pragma once

#include <optional>

#include "dispatch/call.h"

namespace npusim {

std::optional<at::ScalarType> wider_dtype(const Plan& plan, c10::ArrayRef<c10::IValue> arguments);

// Gives the results the first argument's dtype.
void run_widened(const Plan& plan, Stack& stack, at::ScalarType wide);

} // namespace npusim
