#include "layout/layout.h"

#include <algorithm>
#include <utility>

namespace isoshard {

Rows owned_rows(std::int64_t rows, int rank, int ranks) {
  const std::int64_t most = (rows + ranks - 1) / ranks;
  const std::int64_t first = std::min(rows, most * rank);
  return {first, std::min(most, rows - first)};
}

Layout::Layout(std::vector<Extent> extents, int ranks) : extents_(std::move(extents)), starts_{0}, ranks_(ranks) {
  for (const Extent& extent : extents_) starts_.push_back(aligned(starts_.back() + extent.rows * extent.row_bytes));
}

ByteRange Layout::in_whole(std::size_t parameter) const {
  return {starts_[parameter], extents_[parameter].rows * extents_[parameter].row_bytes};
}

ByteRange Layout::piece_in_whole(std::size_t parameter, int owner) const {
  const Extent& extent = extents_[parameter];
  const Rows rows = owned_rows(extent.rows, owner, ranks_);
  return {starts_[parameter] + rows.first * extent.row_bytes, rows.count * extent.row_bytes};
}

std::int64_t Layout::parcel_bytes(int owner) const {
  std::int64_t bytes = 0;
  for (std::size_t parameter = 0; parameter < parameters(); ++parameter)
    bytes += aligned(piece_in_whole(parameter, owner).size);
  return bytes;
}

std::vector<ByteRange> Layout::pieces_in_parcel(int owner) const {
  std::vector<ByteRange> pieces;
  pieces.reserve(parameters());
  std::int64_t offset = 0;
  for (std::size_t parameter = 0; parameter < parameters(); ++parameter) {
    pieces.push_back({offset, piece_in_whole(parameter, owner).size});
    offset = aligned(pieces.back().end());
  }
  return pieces;
}

}  // namespace isoshard
