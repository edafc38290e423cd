// The simulator's operators. Nearly all copy their arguments to the CPU and back, so only copies touch its memory.
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/Reduction.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_has_compatible_shallow_copy_type_native.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/result_type.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <cmath>
#include <set>

#include "timeline.h"

namespace simulator {
namespace {

// The operator whose arguments are being copied, if any.
thread_local const std::string* running = nullptr;

class Running {
 public:
  explicit Running(const std::string& name) : outer_(std::exchange(running, &name)) {}
  Running(const Running&) = delete;
  Running& operator=(const Running&) = delete;
  ~Running() { running = outer_; }

 private:
  const std::string* outer_;
};

// Pinned memory that the device is still to read. The device's own later write to it is in order.
std::map<const void*, std::shared_ptr<bool>> being_read;

at::Tensor bits_of(const at::Tensor& tensor) {
  return tensor.clone(at::MemoryFormat::Contiguous).view(-1).view(at::kByte);
}

void download_later(const at::Tensor& values, const at::Tensor& host) {
  const auto* const first = static_cast<const char*>(host.const_data_ptr());
  for (auto entry = being_read.lower_bound(first); entry != being_read.lower_bound(first + host.nbytes());) {
    *entry->second = false;
    entry = being_read.erase(entry);
  }
  const at::Tensor alias = host.variable_data();
  timeline().when_reached(current_stream(), [alias, values = values.clone()] { alias.copy_(values); });
  alias.is_floating_point() ? alias.fill_(NAN) : alias.zero_();
}

void watch_upload(const at::Tensor& host) {
  const auto is_watched = being_read[host.const_data_ptr()] = std::make_shared<bool>(true);
  timeline().when_reached(current_stream(), [is_watched, alias = host.variable_data(), before = bits_of(host)] {
    if (*is_watched && !bits_of(alias).equal(before)) timeline().complain("the host wrote to memory being copied");
  });
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  if (to.numel() == 0) return to;
  const std::string what = running != nullptr ? *running : "a copy";
  timeline().use(current_stream(), from, /*writes=*/false, what);
  timeline().use(current_stream(), to, /*writes=*/true, what);
  const bool crosses = running == nullptr && from.is_cpu() != to.is_cpu();
  const bool is_queued = crosses && non_blocking && (from.is_cpu() || to.is_pinned());
  if (crosses && !is_queued) timeline().wait_on_host(timeline().record(current_stream()));
  if (is_queued && to.is_cpu()) {
    download_later(on_host(from), to);
    return to;
  }
  if (is_queued && from.is_pinned()) watch_upload(from);
  on_host(to).variable_data().copy_(on_host(from));
  return to;
}

void make_room(const at::Tensor& tensor) {
  const std::size_t bytes = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.element_size(),
                                                             tensor.storage_offset());
  if (tensor.numel() == 0 || bytes <= tensor.storage().nbytes()) return;
  at::detail::getPrivateUse1Hooks().resizePrivateUse1Bytes(tensor.storage(), bytes);
}

const at::Tensor& resize_tensor(const at::Tensor& tensor, at::IntArrayRef shape,
                                std::optional<at::MemoryFormat> /*format*/) {
  if (tensor.sizes() == shape) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  make_room(tensor);
  return tensor;
}

at::Tensor& set_storage(at::Tensor& tensor, at::Storage storage, std::int64_t offset, at::IntArrayRef shape,
                        at::IntArrayRef strides) {
  c10::TensorImpl& inner = *tensor.unsafeGetTensorImpl();
  inner.set_storage_keep_dtype(std::move(storage));
  inner.set_storage_offset(offset);
  strides.empty() ? inner.set_sizes_contiguous(shape) : inner.set_sizes_and_strides(shape, strides);
  return tensor;
}

at::Tensor copy_and_resize(const at::Tensor& from, const at::Tensor& to) {
  return copy_from(from, to.is_cpu() ? to.resize_(from.sizes()) : resize_tensor(to, from.sizes(), {}), false);
}

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

at::Tensor empty(at::IntArrayRef shape, std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                 std::optional<at::Device> device, std::optional<bool> /*pins*/,
                 std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(shape, c10::GetAllocator(kType), kKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef shape, at::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                         std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                         std::optional<bool> /*pins*/) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(shape, strides, c10::GetAllocator(kType), kKeys,
                                           c10::dtype_or_default(dtype));
}

void record_stream(at::Tensor& tensor, c10::Stream stream) { timeline().lend(tensor.const_data_ptr(), stream.id()); }

// Whether CUDA has no deterministic kernel for this call.
bool adds_in_any_order(const c10::FunctionSchema& schema, const torch::jit::Stack& stack) {
  static const std::set<std::string> kAlways{"aten::_adaptive_avg_pool2d_backward",
                                             "aten::_adaptive_avg_pool3d_backward",
                                             "aten::adaptive_max_pool2d_backward",
                                             "aten::avg_pool3d_backward",
                                             "aten::fractional_max_pool2d_backward",
                                             "aten::fractional_max_pool3d_backward",
                                             "aten::grid_sampler_2d_backward",
                                             "aten::grid_sampler_3d_backward",
                                             "aten::max_unpool2d",
                                             "aten::max_unpool3d",
                                             "aten::reflection_pad1d_backward",
                                             "aten::reflection_pad2d_backward",
                                             "aten::reflection_pad3d_backward",
                                             "aten::upsample_bicubic2d_backward",
                                             "aten::upsample_linear1d_backward",
                                             "aten::upsample_trilinear3d_backward",
                                             "aten::_ctc_loss_backward"};
  const auto argument = [&](const char* name) {
    return stack[stack.size() - schema.arguments().size() + schema.argumentIndexWithName(name).value_or(0)];
  };
  const std::string& name = schema.name();
  if (name == "aten::nll_loss2d_forward") return argument("reduction").toInt() != at::Reduction::None;
  if (name == "aten::histc") return argument("self").toTensor().is_floating_point();
  if (name == "aten::bincount") return argument("weights").isTensor() && argument("weights").toTensor().defined();
  if (name == "aten::put_") return argument("accumulate").toBool();
  if (name == "aten::scatter_reduce") return argument("reduce").toStringRef() == "prod";
  return kAlways.contains(name);
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  // On a GPU, these make the host wait for a value or a size.
  static const std::set<std::string> kWaiting{"aten::_local_scalar_dense", "aten::equal",    "aten::nonzero",
                                              "aten::masked_select",       "aten::_unique2", "aten::bincount"};
  if (adds_in_any_order(op.schema(), *stack)) at::globalContext().alertNotDeterministic(op.schema().name());
  const Running scope(op.schema().name());
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
  if (kWaiting.contains(*running)) timeline().wait_on_host(timeline().record(current_stream()));
}

// CUDA rounds a square root correctly, and torch's CPU kernel may not.
at::Tensor exact_root(const at::Tensor& tensor) {
  static const std::string kName = "aten::sqrt";
  const Running scope(kName);
  const at::Tensor wide = tensor.cpu().to(at::kDouble).contiguous();
  auto* values = wide.mutable_data_ptr<double>();
  std::transform(values, values + wide.numel(), values, [](double value) { return std::sqrt(value); });
  return wide.to(at::result_type(tensor, 1.0)).to(tensor.device());
}

std::vector<at::Tensor> exact_roots(at::TensorList tensors) {
  std::vector<at::Tensor> roots;
  std::transform(tensors.begin(), tensors.end(), std::back_inserter(roots), exact_root);
  return roots;
}

// As for CUDA, `tensor.data = ...` can move a dense tensor between the CPU and the device.
bool can_take_data_of(const at::Tensor& tensor, const at::Tensor& other) {
  const auto is_plain = [](const at::Tensor& t) {
    return (t.is_cpu() || t.is_privateuseone()) && t.layout() == at::kStrided &&
           !t.key_set().has(c10::DispatchKey::Python);
  };
  return (is_plain(tensor) && is_plain(other)) || at::native::_has_compatible_shallow_copy_type(tensor, other);
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  library.impl("_has_compatible_shallow_copy_type", can_take_data_of);
}

// Of autocast's rules, only that for linear layers.
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) { library.fallback(torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m){KERNEL_PRIVATEUSEONE(linear, lower_precision_fp)}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_and_resize);
  library.impl("_has_compatible_shallow_copy_type", can_take_data_of);
  library.impl("sqrt", exact_root);
  library.impl("_foreach_sqrt", exact_roots);
  library.impl("resize_", resize_tensor);
  library.impl("record_stream", record_stream);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("set_.source_Storage", static_cast<at::Tensor& (*)(at::Tensor&, at::Storage)>(at::native::set_));
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  // Their default kernels ask each device for one of its own.
  for (const char* name : {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
  }
}

}  // namespace
}  // namespace simulator
