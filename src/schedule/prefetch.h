// Chooses how far to prefetch. A round makes every rank wait for the slowest, so small units share one.
#pragma once

#include <cstdint>

#include "unit/parameter_group.h"

namespace isoshard {

// Of parameters that are fetched early, and again of gradients that wait. More saves rounds, and costs memory and
// cache.
inline constexpr std::int64_t kBytesInRound = 4 << 20;

class Lookahead {
 public:
  // Where transfers overlap with computing, one unit is worth fetching however large it is.
  explicit Lookahead(const Communicator& transport)
      : takes_any_(transport.works_in_background()), most_bytes_(transport.threshold(kBytesInRound)) {}

  bool takes(const ParameterGroup& unit) {
    bytes_ += unit.compute_bytes();
    return std::exchange(takes_any_, false) || (bytes_ <= most_bytes_ && ++units_ <= kMostUnits);
  }

 private:
  static constexpr int kMostUnits = 8;

  bool takes_any_;
  std::int64_t most_bytes_;
  std::int64_t bytes_ = 0;
  int units_ = 0;
};

}  // namespace isoshard
