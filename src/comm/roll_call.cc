#include "comm/roll_call.h"

#include <chrono>
#include <thread>

#include "comm/control.h"

namespace isoshard {

std::int64_t RollCall::add(const std::string& name, std::int64_t amount) const {
  try {
    return add_("isoshard/" + std::to_string(token_) + "/" + name, amount);
  } catch (const std::exception& error) {
    throw CommunicationFailure(std::string(kGroupFailed) + "its store is gone: " + error.what());
  }
}

bool RollCall::are_all_at(const std::string& place) const noexcept {
  // The ranks have just left a round together. Peers that did not fail hear of the failure only after this long.
  constexpr std::chrono::seconds kLongestWait{3};
  constexpr std::chrono::milliseconds kPause{20};
  if (ranks_ == 1) return true;
  try {
    const auto deadline = std::chrono::steady_clock::now() + kLongestWait;
    for (std::int64_t present = sign("stopped/" + place); present < ranks_; present = count("stopped/" + place)) {
      if (std::chrono::steady_clock::now() > deadline) return false;
      std::this_thread::sleep_for(kPause);
    }
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace isoshard
