// Which bytes of which parameter belong to which rank. A unit is packed by bytes, so any dtypes can share it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "isoshard/rows.h"

namespace isoshard {

// Torch's allocator aligns tensors this way, and some of its kernels choose a path, and so their bits, by it.
inline constexpr std::int64_t kAlignment = 64;

constexpr std::int64_t aligned(std::int64_t bytes, std::int64_t alignment = kAlignment) {
  return (bytes + alignment - 1) / alignment * alignment;
}

// A parameter as the layout sees it. One that takes no part has zero bytes a row.
struct Extent {
  std::int64_t rows = 0;
  std::int64_t row_bytes = 0;
};

struct ByteRange {
  std::int64_t offset = 0;
  std::int64_t size = 0;

  std::int64_t end() const { return offset + size; }
};

// Two arrangements of the same bytes:
//   whole:  [ parameter 0: rank 0's piece, rank 1's piece, ... ][ parameter 1: ... ]   what a forward reads
//   parcel: [ one owner's piece of parameter 0 ][ its piece of parameter 1 ] ...       what travels
class Layout {
 public:
  Layout(std::vector<Extent> extents, int ranks);

  std::size_t parameters() const { return extents_.size(); }

  int ranks() const { return ranks_; }
  // The same whole, cut for another number of ranks.
  Layout recut(int ranks) const { return {extents_, ranks}; }
  std::int64_t whole_bytes() const { return starts_.back(); }
  ByteRange in_whole(std::size_t parameter) const;
  ByteRange piece_in_whole(std::size_t parameter, int owner) const;

  // Rank 0's parcel is never smaller than another's.
  std::int64_t parcel_bytes(int owner) const;
  std::vector<ByteRange> pieces_in_parcel(int owner) const;
  // What an owner gives the others in a gather.
  std::int64_t gather_bytes(int owner) const { return parcel_bytes(owner) * (ranks_ - 1); }

 private:
  std::vector<Extent> extents_;
  std::vector<std::int64_t> starts_;
  int ranks_;
};

}  // namespace isoshard
