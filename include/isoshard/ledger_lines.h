// The lines of a ledger's file, for both front ends. docs/ledger.md has the format.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace isoshard {

inline constexpr const char* kLedgerFormat = "isoshard-ledger";
inline constexpr int kLedgerVersion = 1;

template <typename Value>
using Named = std::vector<std::pair<std::string, Value>>;

std::string ledger_header(const std::vector<std::string>& parameters, const Named<std::string>& set_up,
                          bool is_reproducible);

// `ranks` has the rank that ran each micro-batch.
std::string ledger_step(std::int64_t step, const Named<std::vector<std::uint32_t>>& fingerprints,
                        const std::vector<double>& rates, std::vector<std::int64_t> ranks);

// One of a step's arrays, as it stands in that line.
std::string ledger_array(const std::vector<std::uint32_t>& fingerprints);

}  // namespace isoshard
