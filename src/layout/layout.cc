#include "layout/layout.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "isoshard/rows.h"

namespace isoshard {
namespace {

// Returns false if the piece is not the segment's next.
bool extend(Segment& segment, const Segment& piece) {
  if (segment.parameter != piece.parameter || segment.bytes != piece.bytes) return false;
  if (piece.offset < segment.offset || piece.packed_offset < segment.packed_offset) return false;
  if (segment.count == 1) {
    segment.stride = piece.offset - segment.offset;
    segment.packed_stride = piece.packed_offset - segment.packed_offset;
  }
  const bool follows = piece.offset == segment.offset + segment.count * segment.stride &&
                       piece.packed_offset == segment.packed_offset + segment.count * segment.packed_stride;
  if (follows) ++segment.count;
  return follows;
}

}  // namespace

Rows owned_rows(std::int64_t rows, int rank, int ranks) {
  const std::int64_t most = (rows + ranks - 1) / ranks;
  const std::int64_t first = std::min(rows, most * rank);
  return {first, std::min(most, rows - first)};
}

std::int64_t even_cut_dimension(const std::vector<std::int64_t>& shape, int shards) {
  // Any other cut costs a copy in each gather, which a small matrix or a slight imbalance does not repay.
  constexpr std::int64_t kFewestMatrixElements = 1 << 20;
  const std::int64_t elements = std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
  if (elements == 0 || (shape.size() < 3 && elements < kFewestMatrixElements)) return 0;
  const auto largest_shard = [&](std::int64_t size) { return elements / size * owned_rows(size, 0, shards).count; };
  const auto best =
      std::ranges::min_element(shape, [&](auto a, auto b) { return largest_shard(a) < largest_shard(b); });
  return 3 * largest_shard(*best) <= 2 * largest_shard(shape.front()) ? best - shape.begin() : 0;
}

void add_piece(std::vector<Segment>& segments, const Segment& piece) {
  if (piece.bytes > 0 && (segments.empty() || !extend(segments.back(), piece))) segments.push_back(piece);
}

Layout::Layout(std::vector<Extent> extents, int ranks, std::int64_t alignment)
    : extents_(std::move(extents)), starts_{0}, ranks_(ranks), alignment_(alignment) {
  for (const Extent& extent : extents_)
    starts_.push_back(aligned(starts_.back() + extent.rows * extent.row_bytes, alignment));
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

const std::vector<ByteRange>& Layout::pieces_in_whole(int owner) const {
  std::vector<ByteRange>& pieces = tables_->in_whole[owner];
  while (pieces.size() < parameters()) pieces.push_back(piece_in_whole(pieces.size(), owner));
  return pieces;
}

const std::vector<ByteRange>& Layout::pieces_in_parcel(int owner) const {
  std::vector<ByteRange>& pieces = tables_->in_parcel[owner];
  while (pieces.size() < parameters()) {
    pieces.push_back({pieces.empty() ? 0 : aligned(pieces.back().end()), piece_in_whole(pieces.size(), owner).size});
  }
  return pieces;
}

const Packing& Layout::packing(Packing::Style style) const {
  if (const auto known = tables_->packings.find(style); known != tables_->packings.end()) return known->second;
  Packing packing;
  const int hosts = ranks_ / style.ranks_per_host;
  const auto owner_of = [&](int parcel) { return parcel % hosts * style.ranks_per_host + parcel / hosts; };
  std::vector<std::int64_t> ends;  // Of what each parcel holds so far.
  for (int parcel = 0; parcel < ranks_; ++parcel) {
    const int owner = owner_of(parcel);
    ends.push_back(parcel == 0 ? 0 : ends.back() + packing.parcel_bytes.back());
    packing.parcel_bytes.push_back(owner == style.without ? 0 : parcel_bytes(style.is_padded ? 0 : owner));
  }
  for (std::size_t parameter = 0; parameter < parameters(); ++parameter) {
    for (int parcel = 0; parcel < ranks_; ++parcel) {
      if (owner_of(parcel) == style.without) continue;
      const ByteRange piece = piece_in_whole(parameter, owner_of(parcel));
      add_piece(packing.segments, {parameter, piece.size, 1, piece.offset - starts_[parameter], 0, ends[parcel], 0});
      ends[parcel] += aligned(piece.size);
    }
  }
  return tables_->packings[style] = std::move(packing);
}

const std::vector<Segment>& Layout::copies_of_parcel(int owner) const {
  if (const auto known = tables_->copies.find(owner); known != tables_->copies.end()) return known->second;
  std::vector<Segment> segments;
  const std::int64_t stride = parcel_bytes(owner);
  for (std::size_t parameter = 0; parameter < parameters(); ++parameter) {
    const ByteRange piece = pieces_in_parcel(owner)[parameter];
    const std::int64_t offset = piece_in_whole(parameter, owner).offset - starts_[parameter];
    if (piece.size > 0 && ranks_ > 1)
      segments.push_back({parameter, piece.size, ranks_ - 1, offset, 0, piece.offset, stride});
  }
  return tables_->copies[owner] = std::move(segments);
}

}  // namespace isoshard
