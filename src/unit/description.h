// What ranks must agree on about a model, in a form whose first difference can be put into words.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "comm/by_rank.h"

namespace isoshard {

// "In unit 'blocks.3', 'mlp.up.weight' has shape" and "[512, 128]".
// A list ends with a fact that says so, which keeps facts at the same position comparable.
struct Fact {
  std::string subject;
  std::string value;

  bool operator==(const Fact&) const = default;
  auto fields() { return std::tie(subject, value); }
};

using Description = std::vector<Fact>;

class ParameterGroup;
Description describe(const ParameterGroup& group);

// Covers the values alone, since a unit's name may be learnt at different times on different ranks.
std::uint64_t signature_of(const Description& description);

// Throws an error that names the first difference, if there is one.
void require_same(const ByRank<Description>& by_rank);

// Each rank's `fingerprint_shards`, or none from a rank that is not to be compared.
using ShardFingerprints = ByRank<std::vector<std::uint64_t>>;

// Ranks that hold the same rows must hold the same values, since nothing in a step would bring them back together.
// Throws the same error on every rank, or on none.
void require_same_replicas(const ParameterGroup& group, const ShardFingerprints& shards, const char* problem,
                           const char* fix);

}  // namespace isoshard
