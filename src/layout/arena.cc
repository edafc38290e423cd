#include "layout/arena.h"

#include <algorithm>

namespace isoshard {

ByteRange Arena::allocate(std::int64_t bytes, std::int64_t alignment) {
  // An empty range takes room too, since its offset is its name.
  ByteRange range{0, aligned(std::max<std::int64_t>(bytes, 1), alignment)};
  for (const auto& [offset, size] : sizes_by_offset_) {
    if (range.end() <= offset) break;
    range.offset = aligned(offset + size, alignment);
  }
  sizes_by_offset_.emplace(range.offset, range.size);
  return range;
}

ByteRange Arena::release(std::int64_t offset) {
  const ByteRange range{offset, sizes_by_offset_.at(offset)};
  sizes_by_offset_.erase(offset);
  return range;
}

std::int64_t Arena::top() const {
  if (sizes_by_offset_.empty()) return 0;
  const auto& [offset, size] = *sizes_by_offset_.rbegin();
  return offset + size;
}

}  // namespace isoshard
