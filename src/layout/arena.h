// Hands out ranges of one address space. The same calls give the same ranges, so every rank can keep its own
// copy of the books for memory that all of them share.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>

#include "layout/layout.h"

namespace isoshard {

class Arena {
 public:
  // The lowest gap that fits: memory that was just used, and is still in cache, is used again.
  // Both ends of the range are multiples of `alignment`.
  ByteRange allocate(std::int64_t bytes, std::int64_t alignment = kAlignment) {
    // An empty range takes room too, since its offset is its name.
    ByteRange range{0, aligned(std::max<std::int64_t>(bytes, 1), alignment)};
    for (const auto& [offset, size] : sizes_by_offset_) {
      if (range.end() <= offset) break;
      range.offset = aligned(offset + size, alignment);
    }
    sizes_by_offset_.emplace(range.offset, range.size);
    return range;
  }

  ByteRange release(std::int64_t offset) {
    const ByteRange range{offset, sizes_by_offset_.at(offset)};
    sizes_by_offset_.erase(offset);
    return range;
  }

  // Where the highest range in use ends.
  std::int64_t top() const {
    if (sizes_by_offset_.empty()) return 0;
    const auto& [offset, size] = *sizes_by_offset_.rbegin();
    return offset + size;
  }

 private:
  std::map<std::int64_t, std::int64_t> sizes_by_offset_;
};

}  // namespace isoshard
