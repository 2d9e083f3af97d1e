// Loading and saving clone, cast and clear weights on the host. Where that writes zeros over zeros it is left out,
// which changes no value and keeps the pages out of RAM.
#include "hooks.h"

namespace {

bool large_and_zero(const Tensor& tensor) {
  return tensor.is_cpu() && tensor.layout() == at::kStrided && !small(tensor) &&
         tensor.is_non_overlapping_and_dense() &&
         nogpu::leading_zeros(tensor.const_data_ptr(), tensor.nbytes()) == tensor.nbytes();
}

}  // namespace

bool changes_nothing(const c10::FunctionSchema& schema, const Stack& stack) {
  auto arguments = torch::jit::last(stack, schema.arguments().size());
  if (schema.name() == "aten::zero_") return large_and_zero(arguments[0].toTensor());
  if (schema.name() != "aten::copy_") return false;
  auto &to = arguments[0].toTensor(), &from = arguments[1].toTensor();
  return to.sizes() == from.sizes() && large_and_zero(from) && large_and_zero(to);
}
