// Lets ranks count each other when something has gone wrong.
//
// A rank that was stopped among its transfers cannot ask in a round, since its peers may be waiting for something else.
// So it asks through counters in the process group's store. A step that goes as planned never does.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>
#include <thread>
#include <utility>

#include "comm/control.h"

namespace isoshard {

// Adds to a counter that all ranks share, and returns the sum.
using AddToCounter = std::function<std::int64_t(const std::string& key, std::int64_t amount)>;

class RollCall {
 public:
  // For a rank that is alone, or in a dry run. It speaks for all.
  RollCall() = default;

  // `token` is the same on every rank, and is this engine's alone. `add` is empty if the group has no store.
  RollCall(AddToCounter add, int ranks, std::uint64_t token) : add_(std::move(add)), ranks_(ranks), token_(token) {}

  bool is_possible() const { return is_alone() || add_; }

  bool is_alone() const { return ranks_ == 1; }

  // Both return how often ranks have signed under that name, and throw `CommunicationFailure` if the store is gone.
  std::int64_t sign(const std::string& name) const { return is_alone() ? 0 : add(name, 1); }
  std::int64_t count(const std::string& name) const { return is_alone() ? 0 : add(name, 0); }

  // True if every rank calls it with this place, within a few seconds.
  bool are_all_at(const std::string& place) const noexcept {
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

 private:
  std::int64_t add(const std::string& name, std::int64_t amount) const {
    try {
      return add_("isoshard/" + std::to_string(token_) + "/" + name, amount);
    } catch (const std::exception& error) {
      throw CommunicationFailure(std::string(kGroupFailed) + "its store is gone: " + error.what());
    }
  }

  AddToCounter add_;
  int ranks_ = 1;
  std::uint64_t token_ = 0;
};

}  // namespace isoshard
