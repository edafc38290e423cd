// What to gather before it is needed, and how much.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "comm/network.h"
#include "unit/parameter_group.h"

namespace isoshard {

class ScheduledGroup;

// Of parameters that are fetched early, and again of gradients that wait. Small units go in buckets, so that ranks wait
// for each other less often. In shared memory nothing overlaps, and a bucket that outgrows the cache costs more than
// that.
inline std::int64_t bucket_bytes(const Network& network) {
  return network.threshold(network.works_in_background() ? 4 << 20 : 512 << 10);
}

class Lookahead {
 public:
  // Where transfers overlap with computing, one unit is worth fetching however large it is.
  explicit Lookahead(const Network& network)
      : takes_any_(network.works_in_background()), most_bytes_(bucket_bytes(network)) {}

  bool takes(const ParameterGroup& group) {
    bytes_ += group.compute_bytes();
    return std::exchange(takes_any_, false) || (bytes_ <= most_bytes_ && ++groups_ <= kMostGroups);
  }

 private:
  static constexpr int kMostGroups = 8;

  bool takes_any_;
  std::int64_t most_bytes_;
  std::int64_t bytes_ = 0;
  int groups_ = 0;
};

// What follows a group.
struct PrefetchOrder {
  // The one that was gathered next, the last time.
  std::weak_ptr<ScheduledGroup> successor;
  // A hash of all that were gathered in the last forward whose first round was for it.
  std::uint64_t path = 0;
  // What the user has named.
  std::vector<std::weak_ptr<ScheduledGroup>> in_forward;
  std::vector<std::weak_ptr<ScheduledGroup>> in_backward;
};

// Whether a group's shards stay as they are between a prefetch and its turn. A momentum encoder's do not.
//
//   Untried --begin_trial--> OnTrial --judge--> Trusted or Never
class PrefetchTrust {
 public:
  bool is_untried() const { return state_ == State::Untried; }
  bool is_trusted() const { return state_ == State::Trusted; }
  bool is_lost() const { return state_ == State::Never; }

  // It is watched from now on, and the ranks will compare notes before they use it.
  void begin_trial(std::uint64_t forward) {
    state_ = State::OnTrial;
    watched_in_ = forward;
  }
  bool end_watch(std::uint64_t forward) { return std::exchange(watched_in_, 0) == forward; }

  void judge(bool was_watched_by_all, bool was_stale_on_any) {
    if (was_stale_on_any) state_ = State::Never;
    if (was_watched_by_all && !is_lost()) state_ = State::Trusted;
  }

 private:
  enum class State : std::uint8_t { Untried, OnTrial, Trusted, Never };

  State state_ = State::Untried;
  std::uint64_t watched_in_ = 0;
};

}  // namespace isoshard
