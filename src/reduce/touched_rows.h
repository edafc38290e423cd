// Sends only those rows of a table's gradient that a micro-batch touched. The owner puts the zeros back, so the fold
// sees the same bits.
//
// Each owner's piece has row_capacity for the same number of records: a row's place in that owner's shard, or -1, then
// the row.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "layout/layout.h"

namespace isoshard {

// How many records each piece gets, or zero if the whole gradient should travel. It goes by the number of lookups, and
// not by which rows they touched, so that it is known before the backward and is the same from step to step.
std::int64_t row_capacity_for(const at::Tensor& gradient, std::int64_t lookups, int owners);

Extent extent_of_touched_rows(Extent whole, std::int64_t row_capacity, int owners);

// `rows` is one owner's flat piece of the gradient.
void pack_touched_rows(const at::Tensor& rows, std::int64_t row_bytes, const at::Tensor& piece);
void unpack_touched_rows(const at::Tensor& piece, std::int64_t row_bytes, const at::Tensor& rows);

}  // namespace isoshard
