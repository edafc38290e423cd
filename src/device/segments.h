// A whole unit's copies, from a table. On an accelerator they are one launch.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "layout/layout.h"

namespace isoshard {

// `parameters` are contiguous, and of any dtype. The segments of an undefined one are skipped.
void pack(const std::vector<Segment>& segments, const std::vector<at::Tensor>& parameters, const at::Tensor& packed);
void unpack(const std::vector<Segment>& segments, const at::Tensor& packed, const std::vector<at::Tensor>& parameters);

// Each one's bytes, for `pack` and `unpack`.
std::vector<at::Tensor> parameters_in(const at::Tensor& whole, const Layout& layout);

void copy_pieces(const at::Tensor& from, const std::vector<ByteRange>& from_pieces, const at::Tensor& to,
                 const std::vector<ByteRange>& to_pieces);

}  // namespace isoshard
