// Which bytes of which parameter belong to which rank. A unit is packed by bytes, so any dtypes can share it.
#pragma once

#include <algorithm>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "isoshard/rows.h"

namespace isoshard {

// Torch's allocator aligns tensors this way, and some of its kernels choose a path, and so their bits, by it.
inline constexpr std::int64_t kAlignment = 64;

// The same for CUDA's allocator. cuBLASLt chooses its algorithm by alignment, up to 256 bytes.
inline constexpr std::int64_t kDeviceAlignment = 512;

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

// `count` pieces of one parameter, `bytes` each, that lie at even steps both in it and in a buffer of parcels. A
// parameter that the owners divide evenly is one segment, however many they are.
struct Segment {
  std::size_t parameter = 0;
  std::int64_t bytes = 0;
  std::int64_t count = 0;
  std::int64_t offset = 0;
  std::int64_t stride = 0;
  std::int64_t packed_offset = 0;
  std::int64_t packed_stride = 0;
};

// Adds a segment of one piece, to the last if it is that one's next.
void add_piece(std::vector<Segment>& segments, const Segment& piece);

// All owners' parcels, end to end.
struct Packing {
  struct Style {
    bool is_padded = false;  // Each to the size of the first.
    int without = -1;        // This owner's is empty.
    int ranks_per_host = 1;  // Every host's first rank comes first, then every host's second, and so on.

    auto operator<=>(const Style&) const = default;  // NOLINT(modernize-use-nullptr): it has no pointer.
  };

  std::vector<Segment> segments;
  std::vector<std::int64_t> parcel_bytes;
};

// Two arrangements of the same bytes:
//   whole:  [ parameter 0: rank 0's piece, rank 1's piece, ... ][ parameter 1: ... ]   what a forward reads
//   parcel: [ one owner's piece of parameter 0 ][ its piece of parameter 1 ] ...       what travels
// Its tables are made on first use, and its copies share them, so one thread at a time may use it.
class Layout {
 public:
  // `alignment` is that of each parameter in the whole.
  Layout(std::vector<Extent> extents, int ranks, std::int64_t alignment = kAlignment);

  std::size_t parameters() const { return extents_.size(); }

  int ranks() const { return ranks_; }
  // The same whole, cut for another number of ranks.
  Layout recut(int ranks) const { return {extents_, ranks, alignment_}; }
  std::int64_t whole_bytes() const { return starts_.back(); }
  ByteRange in_whole(std::size_t parameter) const;
  ByteRange piece_in_whole(std::size_t parameter, int owner) const;

  const std::vector<ByteRange>& pieces_in_whole(int owner) const;

  bool is_cut_evenly() const {
    return std::ranges::all_of(extents_, [&](const Extent& each) { return each.rows % ranks_ == 0; });
  }
  // Rank 0's parcel is never smaller than another's.
  std::int64_t parcel_bytes(int owner) const;
  const std::vector<ByteRange>& pieces_in_parcel(int owner) const;
  // What an owner gives the others in a gather.
  std::int64_t gather_bytes(int owner) const { return parcel_bytes(owner) * (ranks_ - 1); }

  const Packing& packing(Packing::Style style) const;
  // The owner's parcel, once for each of the others.
  const std::vector<Segment>& copies_of_parcel(int owner) const;

 private:
  struct Tables {
    std::map<int, std::vector<ByteRange>> in_whole;
    std::map<int, std::vector<ByteRange>> in_parcel;
    std::map<int, std::vector<Segment>> copies;
    std::map<Packing::Style, Packing> packings;
  };

  std::vector<Extent> extents_;
  std::vector<std::int64_t> starts_;
  int ranks_;
  std::int64_t alignment_;
  std::shared_ptr<Tables> tables_ = std::make_shared<Tables>();
};

}  // namespace isoshard
