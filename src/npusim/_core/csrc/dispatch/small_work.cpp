#include "dispatch/small_work.h"

#include "check/checker.h"
#include "memory/host.h"

namespace npusim {

at::Tensor begin_small(
    const Plan& plan,
    c10::ArrayRef<const at::Tensor*> operands,
    c10::IntArrayRef sizes,
    Stream& stream,
    const Step& step) {
  const bool in_place = plan.result_sources[0] == 0;
  Touches touches;
  for (size_t index = 0; index < operands.size(); ++index) {
    check_extent(*operands[index]);
    require_safe(*operands[index]);
    if (step.checked) {
      const Role role = in_place && index > 0 ? Role::Read : plan.uses[0].role;
      add_touches(touches, *operands[index], role);
    }
  }
  if (step.checked) {
    check::access(step, touches);
  }
  const at::Tensor& first = *operands[0];
  at::Tensor result = in_place ? first : new_tensor(stream, sizes, {}, first.dtype());
  expect_write(span_at(result.const_data_ptr(), result.nbytes()));
  if (step.checked && !in_place) {
    check::access(step, {{Region(*result.unsafeGetTensorImpl()), Role::Overwritten}});
  }
  return result;
}

} // namespace npusim
