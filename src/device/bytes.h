// Moves between tensors and the untyped buffers that transports carry.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "layout/layout.h"

namespace isoshard {

// Contiguous. On an accelerator it is not filled in torch's deterministic mode, as `at::empty` would be.
at::Tensor allocate(at::IntArrayRef shape, at::ScalarType dtype, c10::Device device);
at::Tensor allocate_bytes(std::int64_t bytes, c10::Device device);

void require_within(const at::Tensor& buffer, ByteRange range);

// A flat tensor over some bytes of a contiguous one. It skips the dispatcher, and autograd does not see it.
at::Tensor view_bytes(const at::Tensor& buffer, ByteRange range, at::ScalarType dtype = at::kByte);

// The same, over all of its bytes.
at::Tensor view_flat(const at::Tensor& buffer, at::ScalarType dtype);

// Each element's bytes along a new last dimension, for comparisons in which a NaN equals itself and the two zeros
// differ.
at::Tensor bits_of(const at::Tensor& tensor);

bool is_same_view(const at::Tensor& a, const at::Tensor& b);

// A parameter is cut along its first dimension. A scalar is one row.
Extent extent_of(at::IntArrayRef shape, at::ScalarType dtype);

// The rows of a contiguous tensor that a rank owns, flat.
at::Tensor owned_piece(const at::Tensor& whole, int rank, int ranks);

}  // namespace isoshard
