// A quick hash of memory, to tell whether it has changed or is the same elsewhere. No file holds one.
#pragma once

#include "kernels/cpu/lanes.h"

namespace isoshard::kernels {
namespace {

// Word i goes to chain i mod 64 in every variant. Each step of a chain can be undone, so a change of one word always
// shows. So many chains hide the multiplication's latency.
inline std::uint64_t fingerprint(const void* data, std::size_t bytes) {
  constexpr std::size_t kChains = 64;
  constexpr std::size_t kStripe = 4 * kChains;
  Words chains[kChains / kLanes] = {};
  const auto absorb = [&](const char* stripe) {
#pragma GCC unroll 16
    for (std::size_t index = 0; index < kChains / kLanes; ++index) {
      Words words;
      __builtin_memcpy(&words, stripe + index * sizeof(words), sizeof(words));
      words = (chains[index] + words + 1) * 0x9e3779b1U;
      chains[index] = words ^ (words >> 15);
    }
  };
  const char* next = static_cast<const char*>(data);
  for (std::size_t stripe = 0; stripe < bytes / kStripe; ++stripe, next += kStripe) absorb(next);
  char last[kStripe] = {};
  if (bytes % kStripe > 0) __builtin_memcpy(last, next, bytes % kStripe);
  absorb(last);

  std::uint64_t hash = bytes;
  for (std::size_t chain = 0; chain < kChains; ++chain) {
    hash = (hash ^ chains[chain / kLanes][chain % kLanes]) * 0x9e3779b97f4a7c15;
    hash ^= hash >> 32;
  }
  return hash;
}

}  // namespace
}  // namespace isoshard::kernels
