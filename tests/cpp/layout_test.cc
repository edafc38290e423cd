#include "layout/layout.h"

#include <ATen/ATen.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "device/segments.h"
#include "layout/arena.h"

namespace isoshard {
namespace {

TEST(Layout, RowsAreCutAsByChunk) {
  for (std::int64_t rows = 1; rows < 40; ++rows) {
    for (int ranks = 1; ranks < 12; ++ranks) {
      const std::vector<at::Tensor> chunks = at::arange(rows).chunk(ranks);
      for (int rank = 0; rank < ranks; ++rank) {
        const Rows owned = owned_rows(rows, rank, ranks);
        const at::Tensor expected = rank < std::ssize(chunks) ? chunks[rank] : at::arange(0);
        EXPECT_TRUE(at::arange(owned.first, owned.first + owned.count).equal(expected));
      }
    }
  }
}

TEST(Layout, PiecesTileEachAlignedParameterAndNeverOverlapInAParcel) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 500; ++trial) {
    const int ranks = 1 + static_cast<int>(random() % 9);
    std::vector<Extent> extents(random() % 6);
    for (Extent& extent : extents) extent = {std::int64_t(random() % 20), std::int64_t(random() % 100)};
    const Layout layout(extents, ranks);

    std::int64_t end = 0;
    for (std::size_t parameter = 0; parameter < extents.size(); ++parameter) {
      const ByteRange whole = layout.in_whole(parameter);
      EXPECT_TRUE(whole.offset % 64 == 0 && whole.offset >= end && whole.offset < end + 64);
      end = whole.offset;
      for (int owner = 0; owner < ranks; ++owner) {
        EXPECT_EQ(layout.piece_in_whole(parameter, owner).offset, end);
        end = layout.piece_in_whole(parameter, owner).end();
      }
      EXPECT_EQ(end - whole.offset, extents[parameter].rows * extents[parameter].row_bytes);
    }
    EXPECT_LE(end, layout.whole_bytes());

    for (int owner = 0; owner < ranks; ++owner) {
      end = 0;
      for (const ByteRange& piece : layout.pieces_in_parcel(owner)) {
        EXPECT_TRUE(piece.offset % 64 == 0 && piece.offset >= end);
        end = piece.end();
      }
      EXPECT_TRUE(end <= layout.parcel_bytes(owner) && layout.parcel_bytes(owner) <= layout.parcel_bytes(0));
    }
  }
}

TEST(Arena, RangesInUseNeverOverlapAndAllSpaceComesBack) {
  std::mt19937 random(1);
  Arena arena;
  std::vector<ByteRange> held;
  for (int step = 0; step < 5000; ++step) {
    const ByteRange range = arena.allocate(std::int64_t(random() % 1000));
    for (const ByteRange& other : held) ASSERT_TRUE(range.end() <= other.offset || other.end() <= range.offset);
    held.push_back(range);
    std::shuffle(held.begin(), held.end(), random);
    for (const std::size_t keep = random() % 12; held.size() > keep; held.pop_back()) arena.release(held.back().offset);
    ASSERT_LE(arena.top(), 2 * 12 * 1024);
  }
  for (const ByteRange& range : held) arena.release(range.offset);
  EXPECT_EQ(arena.top(), 0);
}

TEST(Layout, ATableDoesNotGrowWithTheOwnersAndPutsEachPieceInItsParcel) {
  const std::vector<Extent> extents{{4096, 24}, {1, 10}, {1001, 3}, {}, {70, 8}};
  for (const int owners : {1, 2, 7, 64, 1024}) {
    for (const Packing::Style style : {Packing::Style{}, {.is_padded = true}, {.without = owners / 2}}) {
      const Layout layout(extents, owners);
      const Packing& packing = layout.packing(style);
      EXPECT_LE(packing.segments.size(), 16);
      std::vector<at::Tensor> parameters;
      std::vector<at::Tensor> unpacked;
      for (const Extent& extent : extents) {
        parameters.push_back(at::randint(1, 255, {extent.rows * extent.row_bytes}, at::kByte));
        unpacked.push_back(at::zeros_like(parameters.back()));
      }
      const at::Tensor packed = at::zeros({c10::sum_integers(packing.parcel_bytes)}, at::kByte);
      pack(packing.segments, parameters, packed);
      unpack(packing.segments, packed, unpacked);
      for (std::int64_t owner = 0, start = 0; owner < owners; start += packing.parcel_bytes[owner++]) {
        for (std::size_t index = 0; index < extents.size(); ++index) {
          const Rows rows = owned_rows(extents[index].rows, static_cast<int>(owner), owners);
          const auto own = [&](const at::Tensor& whole) {
            return whole.narrow(0, rows.first * extents[index].row_bytes, rows.count * extents[index].row_bytes);
          };
          if (owner == style.without) {
            EXPECT_FALSE(own(unpacked[index]).any().item<bool>());
            continue;
          }
          const ByteRange piece = layout.pieces_in_parcel(static_cast<int>(owner))[index];
          EXPECT_TRUE(packed.narrow(0, start + piece.offset, piece.size).equal(own(parameters[index])));
          EXPECT_TRUE(own(unpacked[index]).equal(own(parameters[index])));
        }
      }
    }
  }
}

}  // namespace
}  // namespace isoshard
