// What the hooks in torch's dispatcher share.
#pragma once
#include "nogpu.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/from_blob.h>
#include <torch/library.h>

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using torch::jit::Stack;

// BackendSelect is on in every thread and lies below autograd, autocast and Python modes, so none of them sees this.
inline const c10::DispatchKeySet BACKENDS(c10::DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);

inline const c10::DispatchKeySet ABOVE_BACKENDS =
    c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset | c10::python_ks;

// Runs an op's CUDA host code, and queues the time that its kernels would take.
void run_timed(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack);
// True if a host op would only write zeros over zeros, and so can be left out.
bool changes_nothing(const c10::FunctionSchema& schema, const Stack& stack);

// None if the op has no such argument.
inline IValue argument(const c10::FunctionSchema& schema, c10::ArrayRef<IValue> arguments, const char* name) {
  auto index = schema.argumentIndexWithName(name);
  return index ? arguments[*index] : IValue();
}

inline bool is_attention(const c10::FunctionSchema& schema) {
  return schema.name().starts_with("aten::_scaled_dot_product_flash") ||
         schema.name().starts_with("aten::_scaled_dot_product_efficient");
}

inline std::vector<Tensor> tensors_in(c10::ArrayRef<IValue> values) {
  std::vector<Tensor> found;
  for (auto& value : values) {
    if (value.isTensor() && value.toTensor().defined()) found.push_back(value.toTensor());
    if (value.isList())
      for (auto& tensor : tensors_in(value.toListRef())) found.push_back(tensor);
  }
  return found;
}

inline bool small(const Tensor& tensor) { return tensor.nbytes() <= nogpu::real_bytes(); }
inline bool writes(const c10::Argument& argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

inline Tensor host_view(const Tensor& t) {
  return t.is_cuda() ? at::from_blob(t.data_ptr(), t.sizes(), t.strides(), t.options().device(at::kCPU)) : t;
}

inline IValue on_host(const IValue& value, bool copy) {
  if (value.isTensor() && value.toTensor().defined())
    return copy ? host_view(value.toTensor()).clone() : host_view(value.toTensor());
  if (value.isDevice()) return c10::Device(at::kCPU);
  if (value.isGenerator()) return {};
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (auto& item : value.toListRef()) list.push_back(on_host(item, copy));
  return list;
}

inline void store(const IValue& to, const IValue& from) {
  auto targets = tensors_in(to), sources = tensors_in(from);
  for (size_t i = 0; i < std::min(targets.size(), sources.size()); i++)
    if (targets[i].numel() == sources[i].numel()) host_view(targets[i]).copy_(sources[i].reshape(targets[i].sizes()));
}
