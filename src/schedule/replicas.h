// Ranks that hold the same rows must hold the same values. Nothing in a step would bring them back together.
#pragma once

#include <cstdint>
#include <vector>

#include "comm/by_rank.h"
#include "unit/parameter_group.h"

namespace isoshard {

// Each rank's `fingerprint_shards`, or none from a rank that is not to be compared.
using ShardFingerprints = ByRank<std::vector<std::uint64_t>>;

// Throws the same error on every rank, or on none.
void require_same_replicas(const ParameterGroup& group, const ShardFingerprints& shards, const char* problem,
                           const char* fix);

}  // namespace isoshard
