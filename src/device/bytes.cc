#include "device/bytes.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/accumulate.h>

#include "isoshard/error.h"

namespace isoshard {

at::Tensor allocate(at::IntArrayRef shape, at::ScalarType dtype, c10::Device device) {
  const auto options = at::TensorOptions().dtype(dtype).device(device);
  if (device.is_cpu() || !at::globalContext().deterministicAlgorithms()) return at::empty(shape, options);
  const at::Tensor none = at::empty({0}, options);
  const c10::DeviceGuard guard(device);
  return at::detail::empty_generic(shape, none.storage().allocator(), none.key_set(), dtype, std::nullopt);
}

at::Tensor allocate_bytes(std::int64_t bytes, c10::Device device) { return allocate({bytes}, at::kByte, device); }

void require_within(const at::Tensor& buffer, ByteRange range) {
  if (range.size > 0 && range.end() > static_cast<std::int64_t>(buffer.nbytes())) {
    throw Error("a tensor of ", buffer.nbytes(), " bytes was about to be read up to byte ", range.end(),
                ". A parameter or its gradient has changed shape; change it between steps.");
  }
}

at::Tensor view_bytes(const at::Tensor& buffer, ByteRange range, at::ScalarType dtype) {
  require_within(buffer, range);
  const auto width = static_cast<std::int64_t>(c10::elementSize(dtype));
  const std::int64_t offset = buffer.storage_offset() * buffer.element_size() + range.offset;
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(buffer.storage()),
                                                             buffer.key_set(), c10::scalarTypeToTypeMeta(dtype));
  view.unsafeGetTensorImpl()->set_storage_offset(offset / width);
  view.unsafeGetTensorImpl()->set_sizes_contiguous({range.size / width});
  return view;
}

at::Tensor view_flat(const at::Tensor& buffer, at::ScalarType dtype) {
  return view_bytes(buffer, {0, static_cast<std::int64_t>(buffer.nbytes())}, dtype);
}

at::Tensor bits_of(const at::Tensor& tensor) {
  std::vector<std::int64_t> shape = tensor.sizes().vec();
  shape.push_back(tensor.element_size());
  return view_flat(tensor.contiguous(), at::kByte).view(shape);
}

bool is_same_view(const at::Tensor& a, const at::Tensor& b) {
  return a.is_alias_of(b) && a.storage_offset() == b.storage_offset() && a.dtype() == b.dtype() &&
         a.sizes() == b.sizes() && a.strides() == b.strides();
}

Extent extent_of(at::IntArrayRef shape, at::ScalarType dtype) {
  const auto width = static_cast<std::int64_t>(c10::elementSize(dtype));
  if (shape.empty()) return {1, width};
  return {shape.front(), c10::multiply_integers(shape.slice(1)) * width};
}

at::Tensor owned_piece(const at::Tensor& whole, int rank, int ranks) {
  const Extent extent = extent_of(whole.sizes(), whole.scalar_type());
  const Rows rows = owned_rows(extent.rows, rank, ranks);
  return view_bytes(whole, {rows.first * extent.row_bytes, rows.count * extent.row_bytes}, whole.scalar_type());
}

}  // namespace isoshard
