// Guesses which recorded forward comes next, so that it can begin without a round.
//
// It learns only from what all ranks know, so all make the same guess. A wrong one costs that forward's gathers.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <utility>

namespace isoshard {

// How many times in a row something must happen before it is relied on. Each miss doubles that.
class Backoff {
 public:
  bool is_over() const { return repeats_ >= needed_; }
  void count() { repeats_ = std::min(repeats_ + 1, kMost); }
  void restart() { repeats_ = 0; }
  void note_miss() {
    needed_ = std::min(2 * needed_, kMost);
    restart();
  }

 private:
  static constexpr int kMost = 16;

  int repeats_ = 0;
  int needed_ = 1;
};

class Forecast {
 public:
  static constexpr std::uint64_t kNoForward = 0;

  // The ranks have finished something: a forward or a backward, or else a call such as clipping.
  void arrive_at(std::uint64_t kind, bool is_pass) {
    passes_ = is_pass ? std::min(passes_ + 1, kMostPasses) : 0;
    place_ = {kind, passes_};
  }

  std::uint64_t expected_forward() const {
    if (!place_) return kNoForward;
    auto next = next_forwards_.find(*place_);
    if (next == next_forwards_.end()) next = next_forwards_.find({place_->first, kAnyCount});
    return next != next_forwards_.end() && next->second.backoff.is_over() ? next->second.forward : kNoForward;
  }

  // What they did next.
  void observe(std::uint64_t forward) {
    if (forward != kNoForward) last_forward_ = forward;
    if (!place_) return;
    if (next_forwards_.size() >= kMostPlaces) next_forwards_.clear();
    for (const Place& place : {*place_, Place{place_->first, kAnyCount}}) {
      NextForward& next = next_forwards_[place];
      if (next.forward != forward) {
        const bool was_relied_on = next.forward != kNoForward && next.backoff.is_over();
        was_relied_on ? next.backoff.note_miss() : next.backoff.restart();
      }
      next.forward = forward;
      next.backoff.count();
    }
    lose_place();
  }

  void lose_place() { place_.reset(); }
  std::uint64_t last_forward() const { return last_forward_; }

 private:
  // A kind, and how many passes there have been since the last other call. That count tells a step's last micro-batch
  // from the rest. Where it is new, the kind alone decides.
  using Place = std::pair<std::uint64_t, int>;
  static constexpr int kAnyCount = -1;
  // These keep the table small in a loop that never clips, and in a job that keeps making models.
  static constexpr int kMostPasses = 512;
  static constexpr std::size_t kMostPlaces = 1 << 14;

  struct NextForward {
    std::uint64_t forward = kNoForward;
    Backoff backoff;
  };

  std::optional<Place> place_;
  int passes_ = 0;
  std::uint64_t last_forward_ = kNoForward;
  std::map<Place, NextForward> next_forwards_;
};

}  // namespace isoshard
