// The hash in our file formats, which must never change. It finds accidents, not attacks.
#pragma once

#include <bit>
#include <cstdint>

namespace isoshard {

// Start from 1. Any change of one word changes the result.
constexpr std::uint64_t mix_into(std::uint64_t hash, std::uint64_t word) {
  return std::rotl((hash ^ word) * 0x9e3779b97f4a7c15, 29);
}

}  // namespace isoshard
