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
  auto sequel = sequels_.find(*place_);
  if (sequel == sequels_.end()) sequel = sequels_.find({place_->first, kAnyCount});
  return sequel != sequels_.end() && sequel->second.patience.is_satisfied() ? sequel->second.forward : kNoForward;
}

void Forecast::observe(std::uint64_t forward) {
  if (forward != kNoForward) last_forward_ = forward;
  if (!place_) return;
  if (sequels_.size() >= kMostPlaces) sequels_.clear();
  for (const Place& place : {*place_, Place{place_->first, kAnyCount}}) {
    Sequel& sequel = sequels_[place];
    if (sequel.forward != forward) {
      const bool was_relied_on = sequel.forward != kNoForward && sequel.patience.is_satisfied();
      was_relied_on ? sequel.patience.disappoint() : sequel.patience.restart();
    }
    sequel.forward = forward;
    sequel.patience.count();
  }
  lose_place();
}

}  // namespace isoshard
