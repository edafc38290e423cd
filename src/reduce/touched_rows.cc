#include "reduce/touched_rows.h"

#include <algorithm>
#include <cstring>

#include "device/bytes.h"

namespace isoshard {
namespace {

constexpr std::int64_t kPlaceBytes = sizeof(std::int64_t);

template <typename Visit>
void for_each_touched_row(const at::Tensor& rows, std::int64_t row_bytes, const Visit& visit) {
  const auto* row = static_cast<const char*>(rows.const_data_ptr());
  const std::int64_t count = static_cast<std::int64_t>(rows.nbytes()) / row_bytes;
  for (std::int64_t place = 0; place < count; ++place, row += row_bytes) {
    if (row[0] != 0 || std::memcmp(row, row + 1, row_bytes - 1) != 0) visit(place, row);
  }
}

}  // namespace

std::int64_t row_capacity_for(const at::Tensor& gradient, std::int64_t lookups, int owners) {
  const Extent whole = extent_of(gradient.sizes(), gradient.scalar_type());
  const Extent packed = extent_of_touched_rows(whole, lookups, owners);
  if (lookups == 0 || whole.row_bytes == 0 || 2 * packed.rows * packed.row_bytes > whole.rows * whole.row_bytes)
    return 0;
  // A nested backward may have brought more.
  std::int64_t touched = 0;
  for_each_touched_row(gradient, whole.row_bytes, [&](auto, auto) { ++touched; });
  return touched <= lookups ? lookups : 0;
}

Extent extent_of_touched_rows(Extent whole, std::int64_t row_capacity, int owners) {
  return {row_capacity * owners, kPlaceBytes + whole.row_bytes};
}

void pack_touched_rows(const at::Tensor& rows, std::int64_t row_bytes, const at::Tensor& piece) {
  auto* record = static_cast<char*>(piece.mutable_data_ptr());
  char* const end = record + piece.numel();
  for_each_touched_row(rows, row_bytes, [&](std::int64_t place, const char* row) {
    std::memcpy(record, &place, kPlaceBytes);
    std::memcpy(record + kPlaceBytes, row, row_bytes);
    record += kPlaceBytes + row_bytes;
  });
  std::memset(record, 0xff, end - record);
}

void unpack_touched_rows(const at::Tensor& piece, std::int64_t row_bytes, const at::Tensor& rows) {
  if (rows.numel() == 0) return;
  auto* first_row = static_cast<char*>(rows.mutable_data_ptr());
  std::memset(first_row, 0, rows.nbytes());
  const auto* records = static_cast<const char*>(piece.const_data_ptr());
  for (std::int64_t at = 0; at < piece.numel(); at += kPlaceBytes + row_bytes) {
    std::int64_t place = 0;
    std::memcpy(&place, records + at, kPlaceBytes);
    if (place < 0) break;
    std::memcpy(first_row + place * row_bytes, records + at + kPlaceBytes, row_bytes);
  }
}

}  // namespace isoshard
