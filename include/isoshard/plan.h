// What each strategy would hold and send, from the layout that the engine itself uses. Nothing here communicates.
#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <string>
#include <vector>

namespace isoshard {

inline constexpr int kMostPlannedRanks = 16384;

struct PlannedParameter {
  std::vector<std::int64_t> shape;
  c10::ScalarType stored_dtype;
  c10::ScalarType compute_dtype;
  bool is_table = false;  // Its gradient is fp32.
};

// In bytes, for rank 0, whose shards are the largest. Activations are not counted.
struct Plan {
  std::string strategy;
  std::int64_t stored = 0;    // Parameters, their gradients and AdamW's state.
  std::int64_t gathered = 0;  // At the most.
  // Sent for one micro-batch, as `Traffic` counts them. Over a network a table may send fewer.
  std::int64_t gather_bytes = 0;
  std::int64_t exchange_bytes = 0;
};

// The last unit is the root, which stays gathered. HSDP is planned if `shards` divides the ranks into replicas.
std::vector<Plan> plan(const std::vector<std::vector<PlannedParameter>>& units, int ranks, int shards);

}  // namespace isoshard
