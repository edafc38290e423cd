#include "schedule/forecast.h"

namespace isoshard {
namespace {

// These keep the table small in a loop that never clips, and in a job that keeps making models.
constexpr int kMostPasses = 512;
constexpr std::size_t kMostPlaces = 1 << 14;

}  // namespace

void Forecast::arrive_at(std::uint64_t kind, bool is_pass) {
  passes_ = is_pass ? std::min(passes_ + 1, kMostPasses) : 0;
  place_ = {kind, passes_};
}

std::uint64_t Forecast::expected_forward() const {
  if (!place_) return kNoForward;
  auto next = next_forwards_.find(*place_);
  if (next == next_forwards_.end()) next = next_forwards_.find({place_->first, kAnyCount});
  return next != next_forwards_.end() && next->second.backoff.is_over() ? next->second.forward : kNoForward;
}

void Forecast::observe(std::uint64_t forward) {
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

}  // namespace isoshard
