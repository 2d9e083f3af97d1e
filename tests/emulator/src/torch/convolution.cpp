// Convolutions, in cuDNN's place: results on the card, true values if they are small, and time. No workspace is taken.
#include "hooks.h"

#include <ATen/native/ConvUtils.h>

namespace {

// The results' shapes; none for a gradient that is not wanted.
std::vector<std::optional<std::vector<int64_t>>> shapes(const c10::FunctionSchema& schema, const Stack& arguments) {
  auto get = [&](const char* name) { return argument(schema, arguments, name); };
  auto input = get("input").toTensor().sizes().vec(), weight = get("weight").toTensor().sizes().vec();
  if (!get("output_mask").isNone()) {
    auto wanted = get("output_mask").toBoolList();
    std::vector<std::optional<std::vector<int64_t>>> all = {input, weight,
                                                            std::vector{get("grad_output").toTensor().size(1)}};
    for (int i = 0; i < 3; i++)
      if (!wanted[i]) all[i].reset();
    return all;
  }
  auto each = [&](const char* name) {  // one value stands for every dimension
    auto values = get(name).toIntVector();
    return values.resize(input.size() - 2, int64_t(values[0])), values;
  };
  if (!get("transposed").toBool())
    return {at::native::conv_output_size(input, weight, each("padding"), each("stride"), each("dilation"))};
  return {at::native::conv_input_size(input, weight, each("padding"), each("output_padding"), each("stride"),
                                      each("dilation"), get("groups").toInt())};
}

void convolve(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  auto& schema = op.schema();
  Stack arguments = torch::jit::last(*stack, schema.arguments().size()).vec(), results;
  auto get = [&](const char* name) { return argument(schema, arguments, name); };
  Tensor input = get("input").toTensor(), weight = get("weight").toTensor();
  if (!input.is_cuda()) return op.redispatchBoxed(keys & BACKENDS, stack);
  TORCH_CHECK(input.options().type_equal(weight.options()), "Input type and weight type should be the same");

  c10::impl::ExcludeDispatchKeyGuard plain(ABOVE_BACKENDS);
  for (auto& shape : shapes(schema, arguments)) results.push_back(shape ? input.new_zeros(*shape) : Tensor());
  if (std::ranges::all_of(tensors_in(arguments), small) && std::ranges::all_of(tensors_in(results), small)) {
    Stack host;
    for (auto& value : arguments) host.push_back(on_host(value, false));
    op.callBoxed(host);
    for (size_t i = 0; i < results.size(); i++) store(results[i], host[i]);
  }

  bool backward = results.size() > 1;
  Tensor output = (backward ? get("grad_output") : results[0]).toTensor();
  double flops = 2. * (get("transposed").toBool() ? input : output).numel() * weight.numel() / weight.size(0);
  double rate = input.element_size() > 2 ? nogpu::pace::TF32_GEMM : nogpu::pace::HALF_GEMM;
  int passes = backward ? tensors_in({results[0], results[1]}).size() : 1;
  nogpu::enqueue_seconds(passes * nogpu::pace::kernel(flops, rate, input.nbytes() + output.nbytes()));
  torch::jit::drop(*stack, arguments.size());
  stack->insert(stack->end(), results.begin(), results.end());
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, BackendSelect, library) {
  for (auto name : {"convolution", "convolution_backward"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<convolve>());
}
