// Finds out whether all ranks were stopped at the same place, as they are when all run out of memory at one batch size.
//
// A rank that was stopped among its transfers cannot ask through the transport, since its peers may be waiting there
// for something else. So it asks through the process group's store.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "comm/c10d/c10d_calls.h"

namespace isoshard {

class RollCall {
 public:
  // For one rank, which is always with itself.
  RollCall() = default;

  // `token` is the same on every rank, and is this engine's alone.
  RollCall(c10d::ProcessGroup& group, std::uint64_t token)
      : add_(c10d_calls::counters_of(group)), ranks_(c10d_calls::ranks(group)), token_(token) {}

  // True if every rank calls it with this place, within a few seconds.
  bool are_all_at(const std::string& place) const noexcept;

 private:
  c10d_calls::AddToCounter add_;
  int ranks_ = 1;
  std::uint64_t token_ = 0;
};

}  // namespace isoshard
