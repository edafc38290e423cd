#include "comm/roll_call.h"

#include <thread>

namespace isoshard {

bool RollCall::are_all_at(const std::string& place) const noexcept {
  // The ranks have just left a round together. Peers that did not fail hear of the failure only after this long.
  constexpr std::chrono::seconds kPatience{3};
  constexpr std::chrono::milliseconds kPause{20};
  if (ranks_ == 1) return true;
  try {
    const std::string key = "isoshard/stopped/" + std::to_string(token_) + "/" + place;
    const auto deadline = std::chrono::steady_clock::now() + kPatience;
    for (std::int64_t present = add_(key, 1); present < ranks_; present = add_(key, 0)) {
      if (std::chrono::steady_clock::now() > deadline) return false;
      std::this_thread::sleep_for(kPause);
    }
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace isoshard
