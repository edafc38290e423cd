// Hands out ranges of one address space. The same calls give the same ranges, so every rank can keep its own
// copy of the books for memory that all of them share.
#pragma once

#include <cstdint>
#include <map>

#include "layout/layout.h"

namespace isoshard {

class Arena {
 public:
  // The lowest gap that fits: memory that was just used, and is still in cache, is used again.
  // Both ends of the range are multiples of `alignment`.
  ByteRange allocate(std::int64_t bytes, std::int64_t alignment = kAlignment);
  ByteRange release(std::int64_t offset);

  // Where the highest range in use ends.
  std::int64_t top() const;

 private:
  std::map<std::int64_t, std::int64_t> sizes_by_offset_;
};

}  // namespace isoshard
